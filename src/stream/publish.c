#include "src/stream/publish.h"

#include <libgen.h>
#include <string.h>

#include "base/input.h"

static bool load_receipt(struct delivery *delivery, struct arena *arena)
{
    struct error ignored = { 0 };
    struct file_record record;
    json_object *entry = json_load(delivery->receipt_path, &ignored);
    bool is_valid = manifest_parse_record(entry, arena, &record) &&
                    text_is(record.name, delivery->record.name) &&
                    record.size == delivery->record.size;
    json_object_put(entry);

    if (is_valid)
        delivery->record = record;
    return is_valid;
}

static struct delivery delivery_for(struct destination *destination, const struct plan *plan,
                                    size_t index)
{
    const struct planned_file *file = &plan->files.items[index];
    struct arena *arena = &destination->arena;
    bool is_shard = index < plan->shard_count,
         is_compressed = is_shard && plan->options->compresses;
    struct delivery delivery = {
        .path = destination_path(destination, arena_printf(arena, "%s%s", file->name,
                                                           is_compressed ? COMPRESSED_SUFFIX : "")),
        .partial_path =
            destination_partial_path(destination, arena_printf(arena, "%05zu", index + 1)),
        .receipt_path = is_shard ? receipt_path(destination->path, index, arena) : NULL,
        .record = { file->name, file->size, NULL },
        .is_compressed = is_compressed,
    };

    delivery.is_done = is_shard && destination->state == DESTINATION_OURS &&
                       destination_has_shard(destination, &delivery.record, file->pieces[0].bytes,
                                             file->pieces[0].size) &&
                       load_receipt(&delivery, arena);
    if (!delivery.is_done)
        delivery.record.checksums =
            arena_allocate(arena, window_count(file->size), sizeof(uint64_t));
    return delivery;
}

struct delivery *deliveries_make(struct destination *destination, const struct plan *plan)
{
    struct delivery *all = arena_allocate(&destination->arena, plan->files.count, sizeof *all);
    bool is_published = path_exists(destination_path(destination, MANIFEST_NAME));

    for (size_t i = 0; i < plan->files.count; i++) {
        all[i] = delivery_for(destination, plan, i);
        is_published &= all[i].receipt_path ? all[i].is_done : path_exists(all[i].path);
    }
    for (size_t i = 0; i < plan->files.count; i++) {
        all[i].is_done |= is_published || destination->state == DESTINATION_RELEASED;
        all[i].is_due = !all[i].is_done && is_in_share(&destination->run, i);
    }
    return all;
}

size_t deliveries_take_rest(struct delivery *deliveries, const struct plan *plan)
{
    size_t missing = 0;

    for (size_t i = 0; i < plan->shard_count; i++)
        missing += !deliveries[i].is_done;
    for (size_t i = plan->shard_count; i < plan->files.count && !missing; i++)
        deliveries[i].is_due = !deliveries[i].is_done;
    return missing;
}

/* Readers prefer a decompressed shard, and one that was whole would not have been written again. */
static int remove_decompressed(const struct delivery *delivery, struct arena *arena,
                               struct error *err)
{
    if (!delivery->is_compressed)
        return 0;
    size_t length = strlen(delivery->path) - strlen(COMPRESSED_SUFFIX);
    return remove_file(arena_copy(arena, delivery->path, length), err);
}

int deliver(struct delivery *delivery, struct error *err)
{
    struct arena arena = { 0 };
    struct text_stream receipt;

    if (!delivery->receipt_path)
        return 0;
    manifest_write_record(text_stream_open(&receipt), &delivery->record);
    const char *text = text_stream_close(&receipt, &arena);
    bool failed =
        remove_decompressed(delivery, &arena, err) ||
        rename_durably(delivery->partial_path, delivery->path, err) ||
        replace_file(delivery->receipt_path, delivery->partial_path, text, receipt.size, err);
    arena_free(&arena);
    return failed ? -1 : 0;
}

static int move_into_place(struct destination *destination, const struct delivery *delivery,
                           struct error *err)
{
    if (make_folders(dirname(arena_printf(&destination->arena, "%s", delivery->path)), err))
        return -1;
    return rename_durably(delivery->partial_path, delivery->path, err);
}

static int write_manifest(struct destination *destination, const struct delivery *deliveries,
                          size_t count, struct error *err)
{
    struct file_record *records = arena_allocate(&destination->arena, count, sizeof *records);

    for (size_t i = 0; i < count; i++)
        records[i] = deliveries[i].record;
    const char *text = manifest_text(
        records, count, json_member(destination->run.identity, "options"), &destination->arena);
    return replace_file(destination_path(destination, MANIFEST_NAME),
                        destination_partial_path(destination, "manifest"), text, strlen(text), err);
}

int publish(struct destination *destination, const struct plan *plan,
            const struct delivery *deliveries, struct error *err)
{
    size_t count = plan->files.count;
    size_t last = text_is(deliveries[count - 1].record.name, CONFIG_NAME) ? count - 1 : count;

    for (size_t i = plan->shard_count; i < last; i++)
        if (move_into_place(destination, &deliveries[i], err))
            return -1;
    if (write_manifest(destination, deliveries, count, err))
        return -1;
    return last < count ? move_into_place(destination, &deliveries[last], err) : 0;
}
