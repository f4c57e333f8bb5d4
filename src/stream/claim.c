#include "src/stream/claim.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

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
    if (destination_survey(destination, err) ||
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
