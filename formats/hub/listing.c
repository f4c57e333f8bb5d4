#include "formats/hub/listing.h"

#include <string.h>

#include "base/file.h"
#include "formats/json.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define MAX_FILE_BYTES (1024 * GIB)
#define MAX_ENTRY_BYTES MIB

enum { MAX_NAME_PART = 96, MAX_REVISION = 255, MAX_PATH_BYTES = 1024 };

struct tree_page {
    hub_entry_list *entries;
    struct arena *arena;
};

/* The length of the organization or the name that `text` starts with; 0 if it starts with none. */
static size_t name_part(const char *text)
{
    size_t length = strspn(text, NAME_CHARACTERS);

    return length <= MAX_NAME_PART && *text != '.' ? length : 0;
}

int hub_name_parse(struct hub_name *out, const char *text, struct arena *arena, struct error *err)
{
    const char *start = text + strlen(HUB_PREFIX), *end = start + name_part(start);
    bool has_both = end > start && *end == '/' && name_part(end + 1);

    if (has_both)
        end += 1 + name_part(end + 1);
    bool has_revision = *end == '@' && end[1] && strlen(end) <= MAX_REVISION;

    if (!has_both || !(has_revision || !*end || text_is(end, "/")))
        return refuse(err,
                      "%s: is not a model's name; write " HUB_PREFIX "ORG/NAME, or " HUB_PREFIX
                      "ORG/NAME@REVISION",
                      text);
    *out =
        (struct hub_name){ arena_copy(arena, start, end - start), has_revision ? end + 1 : "main" };
    return 0;
}

const char *url_encoded(const char *text, bool is_path, struct arena *arena)
{
    struct text_stream out;

    text_stream_open(&out);
    for (; *text; text++)
        if (strchr(NAME_CHARACTERS, *text) || (is_path && *text == '/'))
            fputc(*text, out.file);
        else
            fprintf(out.file, "%%%02X", (unsigned char)*text);
    return text_stream_close(&out, arena);
}

bool is_hex(const char *text, size_t digits)
{
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}

static int strange_answer(const char *name, const char *what, struct error *err)
{
    return fail(err,
                "%s: the hub's answer does not give %s; check that HF_ENDPOINT names a hub or "
                "a mirror of one, and that no proxy answers in its place",
                name, what);
}

static int take_commit(struct json_cursor *cursor, const char *key, void *context)
{
    json_object **commit = context;

    if (!text_is(key, "sha") || *commit)
        return json_skip(cursor);
    return json_take(cursor, MAX_ENTRY_BYTES, commit);
}

static int find_commit(struct json_cursor *cursor, void *commit)
{
    return json_walk_object(cursor, take_commit, commit);
}

const char *hub_parse_commit(const char *name, struct span answer, struct arena *arena,
                             struct error *err)
{
    struct error ignored = { 0 };
    json_object *value = NULL;
    const char *commit = NULL;

    if (answer.size &&
        !json_visit_text(name, answer.bytes, answer.size, find_commit, &value, &ignored) &&
        is_hex(json_text(value), SHA1_DIGITS))
        commit = arena_printf(arena, "%s", json_text(value));
    else
        (void)strange_answer(name, "a commit", err);
    json_object_put(value);
    return commit;
}

/* One spelling for each file: no ".", "..", or empty part. */
static bool is_plain_path(const char *path)
{
    if (strlen(path) > MAX_PATH_BYTES || !is_utf8(path) || !is_contained_path(path) ||
        matches_any(path, LIST(".", "./*", "*/.", "*/./*", "*//*", "*/")))
        return false;
    while (*path && !control_size(path))
        path++;
    return !*path;
}

static int add_entry(struct tree_page *page, json_object *file, const char *name, struct error *err)
{
    json_object *large = json_member(file, "lfs");
    const char *path = json_text(json_member(file, "path"));
    const char *hash = json_text(json_member(large ? large : file, "oid"));
    int64_t size = json_integer(file, "size", -1);

    if (!path || !is_plain_path(path))
        return refuse(err,
                      "%s: has a file named %s, which cannot be kept inside a folder; tell the "
                      "model's owner",
                      name, json_compact(json_member(file, "path")));
    /* The hub hides hashes from those who may not download the file. */
    if (hash && *hash == '*')
        return refuse(err, "%s: is gated; " GATED_REMEDY, name);
    if (!is_hex(hash, large ? SHA256_DIGITS : SHA1_DIGITS) || (uint64_t)size > MAX_FILE_BYTES)
        return strange_answer(name, "each file's hash and size", err);
    if (page->entries->count == MAX_HUB_FILES)
        return refuse(err, "%s: is over the limit of %d files; download it, and give its folder",
                      name, MAX_HUB_FILES);
    array_push(page->entries, (struct hub_entry){ arena_printf(page->arena, "%s", path), size,
                                                  arena_printf(page->arena, "%s", hash) });
    return 0;
}

static int take_entry(struct json_cursor *cursor, void *page)
{
    json_object *file;

    if (json_take(cursor, MAX_ENTRY_BYTES, &file))
        return -1;
    int status = text_is(json_string(file, "type"), "directory")
                     ? 0
                     : add_entry(page, file, cursor->path, cursor->err);

    json_object_put(file);
    return status;
}

static int take_entries(struct json_cursor *cursor, void *page)
{
    if (json_peek(cursor) != '[')
        return strange_answer(cursor->path, "a list of files", cursor->err);
    return json_walk_array(cursor, take_entry, page);
}

int hub_parse_tree(const char *name, struct span answer, hub_entry_list *entries,
                   struct arena *arena, struct error *err)
{
    if (!answer.size)
        return strange_answer(name, "a list of files", err);
    return json_visit_text(name, answer.bytes, answer.size, take_entries,
                           &(struct tree_page){ entries, arena }, err);
}
