#include "src/job/downloads.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "formats/hub/staging.h"
#include "src/model/layer_files.h"

static file_queue all_shards(const struct checkpoint *source)
{
    file_queue queue = { 0 };

    for (size_t i = 0; i < source->shards.count; i++)
        array_push(&queue, source->shards.shards[i].file.remote);
    return queue;
}

static uint64_t all_bytes(const struct checkpoint *source)
{
    file_queue queue = all_shards(source);
    uint64_t bytes = file_queue_bytes(&queue);

    free(queue.items);
    return bytes;
}

static bool shares_disk(const char *folder, const char *output)
{
    struct arena arena = { 0 };
    struct stat one, other;
    bool is_shared = output && !stat(folder, &one) &&
                     !stat(nearest_existing(output, &arena), &other) && one.st_dev == other.st_dev;

    arena_free(&arena);
    return is_shared;
}

/* What an earlier run downloaded counts as room. */
static uint64_t room_for(const struct input_file *shard, struct download_need need)
{
    const char *folder = staging_folder(shard);
    uint64_t room = MIN(free_bytes_at(folder), UINT64_MAX / 2) + staging_bytes(shard);

    return room - MIN(room, shares_disk(folder, need.output) ? need.output_bytes : 0);
}

static int check_room(const struct input_file *shard, struct download_need need, struct error *err)
{
    uint64_t room = room_for(shard, need);

    if (need.peak_bytes <= room)
        return 0;
    return fail(err,
                "%s: not enough space: the downloads need %s at a time, and %s are free beside "
                "the output; free some space, or name another disk with --staging",
                staging_folder(shard), size_text(need.peak_bytes).text, size_text(room).text);
}

int prepare_downloads(const struct checkpoint *source, struct download_need need,
                      struct reporter *reporter, struct error *err)
{
    const struct input_file *shard = checkpoint_remote_shard(source);

    if (!shard)
        return 0;
    uint64_t whole = need.pass_bytes ? need.pass_bytes : all_bytes(source);
    uint64_t room = room_for(shard, need);
    const char *folder = staging_folder(shard);

    if (check_room(shard, need, err))
        return -1;
    if (need.passes == 1) {
        report_note(reporter, "%s to download, of which %s at a time lie in %s",
                    size_text(whole).text, size_text(need.peak_bytes).text, folder);
    } else if (whole <= room) {
        staging_keep_all(shard);
        report_note(reporter,
                    "the source is read %u times, so all of its %s stay in %s until the end",
                    need.passes, size_text(whole).text, folder);
    } else {
        report_warning(
            reporter,
            "the source is read %u times, and its %s do not fit in %s, so up to %s will be "
            "downloaded; to download it once, name a larger disk with --staging",
            need.passes, size_text(whole).text, folder, size_text(need.passes * whole).text);
    }
    return 0;
}

int prepare_runs(const struct model *model, unsigned passes, struct reporter *reporter,
                 struct error *err)
{
    if (!checkpoint_remote_shard(model->checkpoint))
        return 0;
    struct download_need need = { .peak_bytes = staged_layer_bytes(model), .passes = passes };

    return prepare_downloads(model->checkpoint, need, reporter, err);
}

int check_room_for_run(const struct model *model, struct error *err)
{
    const struct input_file *shard = checkpoint_remote_shard(model->checkpoint);

    if (!shard)
        return 0;
    return check_room(shard, (struct download_need){ .peak_bytes = staged_layer_bytes(model) },
                      err);
}

int download_whole(const struct checkpoint *source, struct reporter *reporter, struct error *err)
{
    if (!checkpoint_remote_shard(source))
        return 0;
    file_queue queue = all_shards(source);
    struct download_need need = { .peak_bytes = file_queue_bytes(&queue), .passes = 1 };
    int status = prepare_downloads(source, need, reporter, err);

    if (!status)
        staging_expect(&queue);
    /* A shard of which nothing is read must have its hash all the same. */
    for (size_t i = 0; i < queue.count && !status; i++)
        status = queue.items[i]->read(queue.items[i], 0, &(char){ 0 }, 1, err);
    free(queue.items);
    return status;
}
