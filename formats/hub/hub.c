#include "formats/hub/hub.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/parallel.h"
#include "formats/shards.h"

#define LOCK_NAME "commit" /* which also holds the commit */

enum { MOST_PAGES = 2000, MOST_RUNS = 4096 };

struct hub_model {
    struct hub_model *next;
    struct arena arena;
    struct hub_request request;
    const char *name;
    struct hub_name parts;
    struct hub_client *client;
    const char *commit;
    hub_entry_list entries;

    const char *home, *folder; /* the second, in the first, has the empty files */
    int lock;
    struct staging *staging;
    struct table by_inode;
    atomic_bool has_failed; /* to peek at a header, and then why */
    struct error *err;
};

static struct hub_model *models;

static struct short_text inode_text(const struct stat *status)
{
    return short_printf("%" PRIu64 ":%" PRIu64, (uint64_t)status->st_dev, (uint64_t)status->st_ino);
}

static struct remote_file *find_remote(const struct stat *status)
{
    const void *found = NULL;

    for (const struct hub_model *model = models; model && !found; model = model->next)
        found = table_get(&model->by_inode, inode_text(status).text);
    return (struct remote_file *)found;
}

const char *hub_local_path(const char *path)
{
    for (const struct hub_model *model = models; model; model = model->next)
        if (text_is(path, model->name))
            return model->folder;
    return path;
}

/* ---- A home for the run ---- */

/* The parent may be shared, as /var/tmp is, so the folder must be ours alone. */
static int make_private_folder(const char *path, struct error *err)
{
    struct stat status;

    if ((mkdir(path, 0700) && errno != EEXIST) || lstat(path, &status))
        return fail_errno(
            err, "%s: cannot keep downloads here, and --staging can name another place", path);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())
        return refuse(err,
                      "%s: is not a folder of yours; remove it, or name another place with "
                      "--staging",
                      path);
    return 0;
}

static bool try_home(struct hub_model *model, const char *path)
{
    if (lock_named(model->lock, path))
        return true;
    close(model->lock);
    model->lock = -1;
    return false;
}

/* Runs that share a parent, such as the parts of one job, each take the first home that is free. */
static int claim_home(struct hub_model *model, const char *parent, const char *run,
                      struct error *err)
{
    struct arena *arena = &model->arena;
    const char *key = arena_printf(arena, "%s %s %d", model->name, run, (int)geteuid());
    uint32_t hash = (uint32_t)XXH3_64bits(key, strlen(key));

    if (make_folders(parent, err))
        return -1;
    for (unsigned number = 1; number <= MOST_RUNS; number++) {
        const char *home = arena_printf(arena, "%s/.requant-%s-%08x-%u", parent,
                                        last_part(model->parts.repository, '/'), hash, number);
        const char *path = arena_printf(arena, "%s/" LOCK_NAME, home);

        if (make_private_folder(home, err))
            return -1;
        model->lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (model->lock < 0 && errno != ENOENT)
            return fail_errno(err, "%s: cannot write", path);
        if (model->lock >= 0 && try_home(model, path)) {
            model->home = home;
            return 0;
        }
    }
    return fail(err, "%s: over %d runs are downloading here; wait for some", parent, MOST_RUNS);
}

/* ---- Listing ---- */

static int ask_for_commit(struct hub_model *model, struct error *err)
{
    struct arena *arena = &model->arena;
    const char *path = arena_printf(arena, "/api/models/%s/revision/%s", model->parts.repository,
                                    url_encoded(model->parts.revision, false, arena));
    struct buffer answer = { 0 };
    const char *unused;

    if (!hub_get_answer(model->client, path, &answer, &unused, arena, err))
        model->commit = hub_parse_commit(model->name, buffer_span(&answer), arena, err);
    free(answer.bytes);
    return model->commit ? 0 : -1;
}

static int pin_commit(struct hub_model *model, struct reporter *reporter, struct error *err)
{
    char *pinned = arena_allocate(&model->arena, SHA1_DIGITS + 1, 1);

    if (model->request.reads_weights && pread(model->lock, pinned, SHA1_DIGITS, 0) == SHA1_DIGITS &&
        is_hex(pinned, SHA1_DIGITS)) {
        model->commit = pinned;
        report_note(reporter, "%s: going on with commit %s; to start anew, delete %s", model->name,
                    pinned, model->home);
        return 0;
    }
    if (ask_for_commit(model, err))
        return -1;
    if (write_at(model->lock, 0, model->commit, SHA1_DIGITS))
        return fail_errno(err, "%s: cannot write", model->home);
    report_note(reporter, "%s is commit %s", model->name, model->commit);
    return 0;
}

static int list_files(struct hub_model *model, struct error *err)
{
    struct arena *arena = &model->arena;
    const char *query = "recursive=true";
    struct buffer answer = { 0 };
    bool failed = false;

    for (size_t page = 0; query && !failed && page < MOST_PAGES; page++) {
        const char *path = arena_printf(arena, "/api/models/%s/tree/%s?%s", model->parts.repository,
                                        model->commit, query);
        failed = hub_get_answer(model->client, path, &answer, &query, arena, err) ||
                 hub_parse_tree(model->name, buffer_span(&answer), &model->entries, arena, err);
    }
    free(answer.bytes);
    if (!failed && query)
        return fail(err, "%s: the hub's list of files does not end; try another mirror",
                    model->name);
    return failed ? -1 : 0;
}

static int add_empty_file(struct hub_model *model, size_t index, struct error *err)
{
    struct arena *arena = &model->arena;
    const char *name = model->entries.items[index].path;
    const char *path = arena_printf(arena, "%s/%s", model->folder, name);
    struct stat status;

    if (make_folders(dirname(arena_printf(arena, "%s", path)), err))
        return -1;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

    if (fd < 0 || close(fd) || stat(path, &status))
        return fail_errno(err, "%s: cannot make a place for %s", model->name, name);
    table_add(&model->by_inode, arena_printf(arena, "%s", inode_text(&status).text),
              staging_file(model->staging, index));
    return 0;
}

/* Opening a model would read each header in turn. */
static void peek_at_header(void *context, size_t index)
{
    struct hub_model *model = context;
    struct remote_file *file = staging_file(model->staging, index);
    const char *path = model->entries.items[index].path;
    struct error why = { 0 };
    uint8_t first;

    if (is_shard_name(path) && !strchr(path, '/') && file->size && !model->has_failed &&
        file->read(file, 0, &first, sizeof first, &why) &&
        !atomic_exchange(&model->has_failed, true))
        *model->err = why;
}

static int check_weights(const struct hub_model *model, struct error *err)
{
    for (size_t i = 0; i < model->entries.count; i++)
        if (is_shard_name(model->entries.items[i].path))
            return 0;
    return refuse(err,
                  "%s: has no .safetensors files; name a release that has, or for PyTorch's .bin "
                  "files, download them and give their folder",
                  model->name);
}

static int make_folder(struct hub_model *model, struct reporter *reporter, struct error *err)
{
    struct arena *arena = &model->arena;
    const char *repository = model->parts.repository;
    const char *path = arena_printf(arena, "/%s/resolve/%s", repository, model->commit);

    model->staging =
        staging_open(model->client, model->name, path, &model->entries, model->home, reporter);
    model->folder = arena_printf(arena, "%s/model", model->home);
    remove_folder(model->folder);
    if (make_folders(model->folder, err))
        return -1;
    for (size_t i = 0; i < model->entries.count; i++)
        if (add_empty_file(model, i, err))
            return -1;
    model->err = err;
    parallel_for(PEEKING_THREADS, model->entries.count, peek_at_header, model);
    return model->has_failed ? -1 : 0;
}

int hub_open(const struct hub_request *request, struct error *err)
{
    const char *name = request->name;
    struct reporter *reporter = request->reporter;

    if (hub_local_path(name) != name)
        return 0;
    struct hub_model *model = allocate(1, sizeof *model);

    *model = (struct hub_model){ models, .request = *request, .name = name, .lock = -1 };
    models = model;
    input_set_remote_finder(find_remote);
    if (hub_name_parse(&model->parts, name, &model->arena, err))
        return -1;
    model->client = hub_client_open(name, reporter, err);
    if (!model->client || claim_home(model, request->parent, request->run, err) ||
        pin_commit(model, reporter, err) || list_files(model, err) ||
        (request->reads_weights && check_weights(model, err)))
        return -1;
    return make_folder(model, reporter, err);
}

/* ---- Closing ---- */

/* Downloads of large files are named by their SHA-256. */
static bool has_downloads(struct hub_model *model)
{
    struct error ignored = { 0 };

    for (const char **name = list_folder(model->home, &model->arena, &ignored); name && *name;
         name++)
        if (is_hex(last_part(*name, '-'), SHA256_DIGITS) &&
            bytes_on_disk(arena_printf(&model->arena, "%s/%s", model->home, *name)))
            return true;
    return false;
}

static void leave_home(struct hub_model *model, const struct error *err)
{
    if (has_error(err) && has_downloads(model))
        report_note(model->request.reporter,
                    "what was downloaded stays in %s for the next run; else delete that",
                    model->home);
    else
        remove_folder(model->home);
}

static void put_name_for_folder(struct hub_model *model, char *text, size_t room)
{
    for (char *at = text; (at = strstr(at, model->folder)); at += strnlen(at, strlen(model->name)))
        snprintf(at, room - (at - text), "%s",
                 arena_printf(&model->arena, "%s%s", model->name, at + strlen(model->folder)));
}

void hub_close_all(struct error *err)
{
    while (models) {
        struct hub_model *model = models;

        models = model->next;
        staging_close(model->staging);
        hub_client_close(model->client);
        if (model->home)
            leave_home(model, err);
        if (model->folder)
            put_name_for_folder(model, err->message, sizeof err->message);
        if (model->lock >= 0)
            close(model->lock);
        free(model->entries.items);
        table_free(&model->by_inode);
        arena_free(&model->arena);
        free(model);
    }
}
