#include "tests/support/files.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>

enum { MAX_FILES = 1024 };

void require(bool condition, const char *subject)
{
    if (condition)
        return;
    fprintf(stderr, "test set-up failed: %s (errno: %s)\n", subject, strerror(errno));
    abort();
}

void *zeroed(size_t size)
{
    void *memory = calloc(size + 1, 1);

    require(memory, "out of memory");
    return memory;
}

char *text(const char *format, ...)
{
    char *result;
    va_list args;

    va_start(args, format);
    require(vasprintf(&result, format, args) >= 0, format);
    va_end(args);
    return result;
}

bool matches(const char *glob, const char *name)
{
    return fnmatch(glob, name, FNM_EXTMATCH) == 0;
}

bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

size_t file_size(const char *path)
{
    struct stat status;

    require(stat(path, &status) == 0, path);
    return status.st_size;
}

struct bytes read_file(const char *path)
{
    size_t size = file_size(path);
    char *data = zeroed(size);
    FILE *file = fopen(path, "rb");

    require(file && fread(data, 1, size, file) == size && fclose(file) == 0, path);
    return (struct bytes){ data, size };
}

static void make_parents(const char *path)
{
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(text("%.*s", (int)(slash - path), path), 0777);
}

void write_file(const char *path, const void *data, size_t size)
{
    make_parents(path);
    FILE *file = fopen(path, "wb");
    require(file && fwrite(data, 1, size, file) == size && fclose(file) == 0, path);
}

void write_text(const char *path, const char *content)
{
    write_file(path, content, strlen(content));
}

void make_link(const char *path, const char *target)
{
    make_parents(path);
    require(symlink(target, path) == 0, path);
}

void move_file(const char *from, const char *to)
{
    make_parents(to);
    require(rename(from, to) == 0, from);
}

void resize_file(const char *path, size_t size)
{
    require(truncate(path, (off_t)size) == 0, path);
}

void flip_byte(const char *path, size_t at)
{
    struct bytes file = read_file(path);

    file.data[at] ^= 1;
    write_file(path, file.data, file.size);
}

void set_modified(const char *path, long seconds)
{
    require(utime(path, &(struct utimbuf){ seconds, seconds }) == 0, path);
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static FTS *walk(const char *path)
{
    FTS *tree = fts_open((char *[]){ text("%s", path), NULL }, FTS_PHYSICAL | FTS_NOCHDIR, by_name);

    require(tree, path);
    return tree;
}

void remove_tree(const char *path)
{
    FTS *tree = walk(path);

    for (FTSENT *entry; (entry = fts_read(tree));)
        if (entry->fts_info != FTS_D && entry->fts_info != FTS_NS)
            require(remove(entry->fts_path) == 0, entry->fts_path);
    fts_close(tree);
}

const char **list_files(const char *folder)
{
    const char **names = zeroed((MAX_FILES + 1) * sizeof *names);
    FTS *tree = walk(folder);
    size_t count = 0;

    for (FTSENT *entry; (entry = fts_read(tree));) {
        if (entry->fts_level == 0 || entry->fts_info == FTS_D || entry->fts_info == FTS_DP)
            continue;
        require(count < MAX_FILES, "too many files");
        names[count++] = text("%s", entry->fts_path + strlen(folder) + 1);
    }
    fts_close(tree);
    return names;
}

char *requoted(const char *source)
{
    char *copy = text("%s", source);

    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}

json_object *parse_json(const char *source)
{
    json_object *value = parse_strict_json(requoted(source), strlen(source));

    require(value, source);
    return value;
}

json_object *parse_strict_json(const char *source, size_t size)
{
    json_tokener *tokener = json_tokener_new();

    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    json_object *value = json_tokener_parse_ex(tokener, source, (int)size);
    bool is_whole = json_tokener_get_parse_end(tokener) == size;
    json_tokener_free(tokener);
    return is_whole ? value : NULL;
}

json_object *read_json(const char *path)
{
    struct bytes content = read_file(path);
    json_object *value = parse_strict_json(content.data, content.size);

    require(value, text("%s is not JSON", path));
    return value;
}

json_object *json_at(json_object *root, const char *pointer)
{
    json_object *value;
    return json_pointer_get(root, pointer, &value) == 0 ? value : NULL;
}

const char *string_at(json_object *root, const char *pointer)
{
    json_object *value = json_at(root, pointer);
    return value ? json_object_get_string(value) : "";
}

size_t count_at(json_object *root, const char *pointer)
{
    return json_object_get_int64(json_at(root, pointer));
}
