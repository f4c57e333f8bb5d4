#include "src/stream/destination.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/calibrate/statistics_writer.h"
#include "src/stream/identity.h"

/* In the run folder. */
#define IDENTITY_NAME "run.json"
#define LOCK_NAME "lock"
#define ABANDONED_NAME "abandoned"

const char *destination_path(struct destination *destination, const char *name)
{
    return arena_printf(&destination->arena, "%s/%s", destination->path, name);
}

const char *destination_run_path(struct destination *destination, const char *name)
{
    return arena_printf(&destination->arena, "%s/%s", destination->run_folder, name);
}

const char *destination_partial_path(struct destination *destination, const char *stem)
{
    return arena_printf(&destination->arena, "%s/%s-%08x" PARTIAL_SUFFIX, destination->run_folder,
                        stem, destination->token);
}

/* The user may have decompressed a compressed one. */
bool destination_has_shard(struct destination *destination, const struct file_record *record,
                           const void *header, size_t header_size)
{
    const char *path =
        plain_or_compressed(destination_path(destination, record->name), &destination->arena);
    struct error ignored = { 0 };
    struct input_file file;
    void *found = allocate(header_size, 1);
    bool is_there = !input_open_shard(&file, path, &ignored) && file.size == record->size &&
                    (!header || (!input_read(&file, 0, found, header_size, &ignored) &&
                                 memcmp(found, header, header_size) == 0));

    input_close(&file);
    free(found);
    return is_there;
}

bool run_has_option(const char *path, const char *option, const char *value)
{
    struct arena arena = { 0 };
    struct error ignored = { 0 };
    json_object *identity =
        json_load(arena_printf(&arena, "%s/" RUN_FOLDER "/" IDENTITY_NAME, path), &ignored);
    bool has_it = text_is(json_string(json_member(identity, "options"), option), value);

    json_object_put(identity);
    arena_free(&arena);
    return has_it;
}

static bool is_link(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
}

/* Whether any folder on the way to a file in the destination is a link, which may lead out. */
static bool passes_link(struct destination *destination, const char *name)
{
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        if (is_link(
                destination_path(destination, arena_copy(&destination->arena, name, slash - name))))
            return true;
    return false;
}

static int check_links(struct destination *destination, struct error *err)
{
    const char *blocked = is_link(destination->run_folder) ? RUN_FOLDER : NULL;

    for (struct lh_entry *at = json_members(json_member(destination->run.identity, "copies")); at;
         at = at->next)
        if (passes_link(destination, lh_entry_k(at)))
            blocked = lh_entry_k(at);
    if (blocked)
        return refuse(err, "%s/%s: would be written through a link; remove the link",
                      destination->path, blocked);
    return 0;
}

/* Weights that a loader would mix with ours, and what an earlier run copied. Other files stay. */
static void mark_replaced(struct destination *destination, const char **names, json_object *before)
{
    destination->state = DESTINATION_REPLACED;
    for (; *names; names++)
        if (is_checkpoint_file(*names))
            array_push(&destination->stale, destination_path(destination, *names));
    for (struct lh_entry *at = json_members(json_member(before, "copies")); at; at = at->next)
        if (is_contained_path(lh_entry_k(at)) && !passes_link(destination, lh_entry_k(at)))
            array_push(&destination->stale, destination_path(destination, lh_entry_k(at)));
}

/* A shard's temporary name starts with its number. Where locks do not reach other hosts, a
 * temporary file outside a part's share may be in use, even in a new folder. */
static bool is_stale(const struct destination *destination, const char *name)
{
    if (destination->state != DESTINATION_REPLACED && ends_with(name, PARTIAL_SUFFIX))
        return is_in_share(&destination->run, strtoul(name, NULL, 10) - 1);
    if (destination->state != DESTINATION_OURS)
        return !text_is(name, LOCK_NAME) && !text_is(name, IDENTITY_NAME);
    return text_is(name, ABANDONED_NAME) || ends_with(name, RESUME_SUFFIX);
}

static int mark_run_files(struct destination *destination, struct error *err)
{
    if (!is_folder(destination->run_folder))
        return 0;
    const char **names = list_folder(destination->run_folder, &destination->arena, err);

    for (const char **name = names; name && *name; name++) {
        const char *path = destination_run_path(destination, *name);
        if (destination->keeps_calibration &&
            (starts_with(*name, STATISTICS_NAME) || text_is(*name, WORK_NAME)))
            destination->kept_bytes += bytes_on_disk(path);
        else if (is_stale(destination, *name))
            array_push(&destination->stale, path);
    }
    return names ? 0 : -1;
}

static int judge_foreign(struct destination *destination, const char **names, struct error *err)
{
    struct name_list foreign = { 0 };

    for (const char **name = names; *name; name++)
        if (!text_is(*name, RUN_FOLDER) && !text_is(*name, "lost+found"))
            name_list_add(&foreign, *name);
    if (foreign.count && !destination->run.force)
        return refuse(err,
                      "%s: is not empty (it holds %s); choose another folder, or add --force to "
                      "replace the model in it",
                      destination->path, foreign.text);
    if (foreign.count)
        mark_replaced(destination, names, NULL);
    return 0;
}

/* Whether each file of the manifest is there, and each shard at its size. */
static bool is_whole(struct destination *destination)
{
    file_record_list records = { 0 };
    struct error ignored = { 0 };
    bool is_there = !manifest_read(destination_path(destination, MANIFEST_NAME),
                                   &destination->arena, &records, &ignored);

    for (size_t i = 0; i < records.count && is_there; i++)
        is_there = is_shard_name(records.items[i].name)
                       ? destination_has_shard(destination, &records.items[i], NULL, 0)
                       : path_exists(destination_path(destination, records.items[i].name));
    free(records.items);
    return is_there;
}

static int judge_run(struct destination *destination, const char **names, json_object *before,
                     struct error *err)
{
    struct name_list changes = identity_changes(before, destination->run.identity);
    bool is_finished = path_exists(destination_path(destination, MANIFEST_NAME));

    /* Shards made with other statistics than the rest would load, and be wrong. */
    bool has_lost_statistics = destination->run.needs_statistics &&
                               !path_exists(destination_run_path(destination, STATISTICS_NAME));

    /* A part that starts late must not undo what the others have finished. */
    bool is_forced = destination->run.force && !destination->run.part.count;
    bool starts_over = is_finished && is_forced;

    if (!is_forced && identity_is_older_twin(before, destination->run.identity) &&
        is_whole(destination)) {
        destination->state = DESTINATION_RELEASED;
        return 0;
    }
    if (!identity_can_continue(before))
        name_list_add(&changes, "another version of requant began it");
    destination->keeps_calibration = !changes.count && has_lost_statistics && !is_finished;
    if (!changes.count && !has_lost_statistics && !starts_over)
        destination->state = DESTINATION_OURS;
    else if (!changes.count || destination->run.force ||
             path_exists(destination_run_path(destination, ABANDONED_NAME)))
        mark_replaced(destination, names, before);
    else
        return refuse(err,
                      "%s: holds %s run that differs from this one: %s; choose another folder, or "
                      "add --force to start again",
                      destination->path, is_finished ? "a finished" : "an unfinished",
                      changes.text);
    return 0;
}

static int survey(struct destination *destination, struct error *err)
{
    const char *existing = nearest_existing(destination->path, &destination->arena);
    const char *identity_path = destination_run_path(destination, IDENTITY_NAME);
    struct error ignored = { 0 }; /* with a damaged identity, the folder is no longer ours */

    destination->state = DESTINATION_NEW;
    destination->stale.count = 0;
    destination->keeps_calibration = false;
    destination->kept_bytes = 0;
    if (!is_folder(existing))
        return refuse(err, "%s: is not a folder; the output needs one", existing);
    if (!path_exists(destination->path))
        return 0;
    const char **names = list_folder(destination->path, &destination->arena, err);
    if (!names || check_links(destination, err))
        return -1;

    json_object *before = json_load(identity_path, &ignored);
    int status = before ? judge_run(destination, names, before, err)
                        : judge_foreign(destination, names, err);
    json_object_put(before);
    if (status || destination->state == DESTINATION_RELEASED)
        return status;
    return mark_run_files(destination, err);
}

int destination_open(struct destination *destination, const char *path, struct run run,
                     struct error *err)
{
    *destination = (struct destination){ .run = run, .lock = -1 };
    if (getrandom(&destination->token, sizeof destination->token, GRND_NONBLOCK) < 0)
        destination->token = getpid();
    destination->path = without_closing_slashes(path, &destination->arena);
    destination->run_folder = destination_path(destination, RUN_FOLDER);
    return survey(destination, err);
}

void destination_close(struct destination *destination)
{
    if (destination->path && destination->lock >= 0)
        close(destination->lock);
    json_object_put(destination->run.identity);
    free(destination->stale.items);
    arena_free(&destination->arena);
}

uint64_t destination_free_bytes(struct destination *destination)
{
    uint64_t bytes = free_bytes_at(destination->path);
    struct stat status;

    for (size_t i = 0; i < destination->stale.count && bytes != UINT64_MAX; i++)
        if (lstat(destination->stale.items[i], &status) == 0 && status.st_nlink == 1)
            bytes += (uint64_t)status.st_blocks * 512;
    return bytes == UINT64_MAX ? bytes : bytes + destination->kept_bytes;
}

/* The bytes of the lock file. The first is held briefly, to claim or to publish. While it works, a
 * part holds its own byte and those of its shards, and a plain run all but the first. */
enum { TURN_BYTE, FIRST_SHARD_BYTE, FIRST_PART_BYTE = FIRST_SHARD_BYTE + MAX_SHARDS };

void destination_await_turn(struct destination *destination)
{
    destination->lacks_locks = lock_await(destination->lock, TURN_BYTE, 1) == LOCK_UNSUPPORTED;
}

static int lock_bytes(const struct destination *destination, uint64_t first, uint64_t count,
                      struct error *err)
{
    if (lock_try(destination->lock, first, count) == LOCK_BUSY)
        return fail(err, "%s: another requant is writing here; wait for it, or stop it",
                    destination->path);
    return 0;
}

static int lock_share(const struct destination *destination, struct error *err)
{
    const struct run *run = &destination->run;

    if (!run->part.count)
        return lock_bytes(destination, FIRST_SHARD_BYTE, 0, err);
    lock_release(destination->lock, FIRST_SHARD_BYTE, 0);
    for (size_t i = 0; i < run->shard_count; i++)
        if (is_in_share(run, i) && lock_bytes(destination, FIRST_SHARD_BYTE + i, 1, err))
            return -1;
    return lock_bytes(destination, FIRST_PART_BYTE + run->part.number, 1, err);
}

int destination_unpublish(struct destination *destination, struct error *err)
{
    static const char *const marks[] = { CONFIG_NAME, MANIFEST_NAME, "model" INDEX_SUFFIX };

    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (remove_file(destination_path(destination, marks[i]), err))
            return -1;
    return sync_folder(destination->path, err);
}

static int remove_stale(const struct destination *destination, struct error *err)
{
    for (size_t i = 0; i < destination->stale.count; i++)
        if (remove_file(destination->stale.items[i], err))
            return -1;
    return 0;
}

static int write_run_file(struct destination *destination, const char *name, const char *text,
                          struct error *err)
{
    return replace_file(destination_run_path(destination, name),
                        destination_partial_path(destination, name), text, strlen(text), err);
}

static int take_over(struct destination *destination, struct error *err)
{
    if (lock_bytes(destination, FIRST_SHARD_BYTE, 0, err) ||
        (destination->state == DESTINATION_REPLACED && destination_unpublish(destination, err)) ||
        remove_stale(destination, err))
        return -1;
    /* The old receipts must be gone for good before the new identity could vouch for them. */
    if (destination->stale.count && sync_folder(destination->run_folder, err))
        return -1;
    destination->stale.count = 0;
    destination->state = DESTINATION_OURS;
    return write_run_file(destination, IDENTITY_NAME, json_pretty(destination->run.identity), err);
}

int destination_claim(struct destination *destination, struct error *err)
{
    const char *path = destination_run_path(destination, LOCK_NAME);
    const struct run *run = &destination->run;

    if (make_folders(destination->run_folder, err))
        return -1;
    destination->lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (destination->lock < 0)
        return fail_errno(err, "%s: cannot create", path);
    destination_await_turn(destination);

    /* The folder may have changed since the first look. */
    if (survey(destination, err) ||
        (destination->state != DESTINATION_OURS && take_over(destination, err)) ||
        lock_share(destination, err) || remove_stale(destination, err))
        return -1;
    if (run->part.count &&
        write_run_file(
            destination, SHARES_NAME,
            shares_text(run->owners, run->shard_count, run->part.count, &destination->arena), err))
        return -1;
    lock_release(destination->lock, TURN_BYTE, 1);
    return 0;
}

void destination_abandon(struct destination *destination)
{
    int fd = open(destination_run_path(destination, ABANDONED_NAME),
                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0)
        close(fd);
}
