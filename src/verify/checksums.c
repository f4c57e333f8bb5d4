/* Checks a folder's bytes against its manifest. */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/host.h"
#include "base/input.h"
#include "src/verify/verify.h"

#define RESTORE "; copy it again, or write the folder again with --force"

enum { READ_AHEAD = 8 };

/* One file. Its windows are shared out; there are thousands in a shard, so the wait at its end is
 * small. */
struct file_check {
    const struct file_record *record;
    struct input_file file;
    bool *is_damaged; /* for each window */
    bool is_packed, spares_cache;
    unsigned workers;
    struct reporter *reporter;
    struct progress *progress;
};

static void count_progress(const struct file_check *check, uint64_t bytes)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    pthread_mutex_lock(&lock);
    check->progress->done += bytes;
    check->reporter->progress(check->reporter, check->progress);
    pthread_mutex_unlock(&lock);
}

static int check_window(void *context, struct worker *worker, size_t index)
{
    struct file_check *check = context;
    uint64_t begin = index * WINDOW_BYTES, size = MIN(check->file.size - begin, WINDOW_BYTES);
    uint64_t ahead = begin + (check->workers + READ_AHEAD) * WINDOW_BYTES;

    input_advise(&check->file, index ? ahead : 0, MIN(ahead + WINDOW_BYTES, check->file.size),
                 POSIX_FADV_WILLNEED);
    if (input_read(&check->file, begin, worker->scratch, size, &worker->err))
        return -1;
    check->is_damaged[index] =
        XXH3_64bits(worker->scratch, size) != check->record->checksums[index];
    count_progress(check, size);
    return 0;
}

static void report_damage(const struct file_check *check, uint64_t begin, uint64_t end,
                          const struct shard_set *shards, struct findings *findings)
{
    struct text_stream stream;
    FILE *names = text_stream_open(&stream);
    const char *separator = ", in ";

    for (size_t i = 0; shards && i < shards->tensors.count; i++) {
        const struct stored_tensor *tensor = &shards->tensors.items[i];
        if (tensor->offset < end && tensor->offset + tensor->size > begin &&
            text_is(tensor->file->path, check->file.path)) {
            fprintf(names, "%s%s", separator, tensor->name);
            separator = ", ";
        }
    }
    const char *where = text_stream_close(&stream, &findings->arena);
    /* The names may be too many for findings_add(). */
    const char *text = arena_printf(&findings->arena,
                                    "%s: damaged or edited; the checksum fails for bytes %" PRIu64
                                    " to %" PRIu64 "%s" RESTORE,
                                    check->file.path, begin, end, where);
    array_push(&findings->of[FINDING_PROBLEM], (struct finding){ text, text, "" });
}

static void check_file(struct file_check *check, const char *path, const struct shard_set *shards,
                       const struct team *team, struct findings *findings)
{
    uint64_t size = check->record->size, windows = window_count(size);
    struct error err = { 0 };

    if (!path_exists(path)) {
        problem(findings, "%s: is in the manifest, but missing" RESTORE, path);
        return;
    }
    check->is_damaged = allocate(windows + 1, sizeof(bool));
    if (!(check->is_packed ? input_open_shard : input_open)(&check->file, path, &err) &&
        check->file.size != size)
        problem(findings,
                "%s: damaged or edited; it has %" PRIu64
                " bytes, and the manifest says %" PRIu64 RESTORE,
                path, check->file.size, size);
    else if (!has_error(&err))
        team_run(team, windows, check_window, check, &err);
    findings_take(findings, FINDING_PROBLEM, &err);
    for (uint64_t first = 0, end; first < windows; first = end + 1) {
        for (end = first; check->is_damaged[end];)
            end++;
        if (end > first)
            report_damage(check, first * WINDOW_BYTES, MIN(end * WINDOW_BYTES, size), shards,
                          findings);
    }
    if (check->spares_cache)
        input_advise(&check->file, 0, size, POSIX_FADV_DONTNEED);
    free(check->is_damaged);
    input_close(&check->file);
}

uint64_t check_checksums(const char *folder, const struct shard_set *shards,
                         const struct team *team, struct reporter *reporter,
                         struct findings *findings)
{
    struct arena arena = { 0 };
    struct progress progress = { .activity = "checking" };
    file_record_list records = { 0 };
    struct error err = { 0 };

    if (manifest_read(arena_printf(&arena, "%s/" MANIFEST_NAME, folder), &arena, &records, &err))
        records.count = 0;
    findings_take(findings, FINDING_PROBLEM, &err);
    for (size_t i = 0; i < records.count; i++)
        progress.total += records.items[i].size;
    for (size_t i = 0; i < records.count; i++) {
        const char *plain = arena_printf(&arena, "%s/%s", folder, records.items[i].name);
        const char *path = plain_or_compressed(plain, &arena);
        struct file_check check = { .record = &records.items[i],
                                    .is_packed = path != plain,
                                    .spares_cache = progress.total > host_memory(),
                                    .workers = team->size,
                                    .reporter = reporter,
                                    .progress = &progress };
        check_file(&check, path, shards, team, findings);
    }
    free(records.items);
    arena_free(&arena);
    return progress.done;
}
