#include "formats/shards.h"

#include <stdlib.h>
#include <string.h>

#include "base/input.h"

/* What a save may drop and still list in its index: a tied head, and buffers that loaders compute.
 */
static const char *const dispensable[] = { "*lm_head.weight", "*.inv_freq",     "*.position_ids",
                                           "*.masked_bias",   "*._extra_state", NULL };

static int open_shard(struct shard_set *set, const char *name, const char *path, struct error *err)
{
    struct shard *shard = &set->shards[set->count++];

    shard->name = arena_printf(&set->arena, "%s", name);
    if (input_open_shard(&shard->file, path, err))
        return -1;
    return safetensors_read(&shard->file, &set->arena, &set->tensors, &shard->header, err);
}

static int name_tensors(struct shard_set *set, const char *path, struct error *err)
{
    if (!set->tensors.count)
        return refuse(err, "%s: holds no tensors; check the path", path);
    for (size_t i = 0; i < set->tensors.count; i++) {
        const struct stored_tensor *tensor = &set->tensors.items[i];
        const struct stored_tensor *twin = table_add(&set->by_name, tensor->name, tensor);
        if (twin)
            return refuse(err,
                          "%s: duplicate tensor %s, also in %s; keep one set of weights in "
                          "the folder, with each tensor once",
                          tensor->file->path, tensor->name, twin->file->path);
    }
    return 0;
}

static int open_listed(struct shard_set *set, struct listing *listing, struct error *err)
{
    uint64_t headers = 0;
    int status = 0;

    if (listing->names.count > MAX_SHARDS)
        return refuse(err, "%s: over the limit of %d shards", listing->folder, MAX_SHARDS);
    sort_names(listing->names.items, listing->names.count);
    set->shards = arena_allocate(&set->arena, listing->names.count, sizeof *set->shards);
    for (size_t i = 0; i < listing->names.count; i++) {
        const char *name = listing->names.items[i];
        const char *path = plain_or_compressed(
            arena_printf(&set->arena, "%s/%s", listing->folder, name), &set->arena);
        if (!path_exists(path)) {
            status = refuse(err, "%s: missing shard; download it", path);
            continue;
        }
        status |= open_shard(set, name, path, err);
        headers += set->shards[set->count - 1].header.size;
        if (headers > MAX_ALL_HEADERS)
            return refuse(err, "%s: its headers are over the limit of %s in all", listing->folder,
                          size_text(MAX_ALL_HEADERS).text);
        if (status && set->tensors.count == MAX_TENSORS)
            break;
    }
    return status;
}

static const struct shard *shard_of(const struct stored_tensor *tensor)
{
    return (const struct shard *)((const char *)tensor->file - offsetof(struct shard, file));
}

static int check_index(struct shard_set *set, const struct listing *listing, struct error *err)
{
    bool *is_indexed = allocate(set->tensors.count, sizeof *is_indexed);
    /* transformers does not open the index of this file. */
    bool is_lone = set->count == 1 && text_is(set->shards[0].name, LONE_SHARD_NAME);
    int status = 0;

    for (size_t i = 0; i < listing->entries.count; i++) {
        const struct index_entry *entry = &listing->entries.items[i];
        const struct stored_tensor *tensor = table_get(&set->by_name, entry->tensor);
        if (tensor)
            is_indexed[tensor - set->tensors.items] = text_is(shard_of(tensor)->name, entry->shard);
        else if (is_lone || matches_any(entry->tensor, dispensable))
            name_list_add(&set->phantoms, entry->tensor);
        else
            status = refuse(err,
                            "%s: lists tensor %s, which %s lacks; get both from one revision of "
                            "the model, or if it needs no such tensor, remove the entry",
                            listing->index_path, entry->tensor, entry->shard);
    }
    for (size_t i = 0; i < set->tensors.count && listing->index_path; i++)
        if (!is_indexed[i])
            name_list_add(&set->misindexed, set->tensors.items[i].name);
    free(is_indexed);
    return status;
}

int shards_open_folder(struct shard_set *set, const char *folder, struct error *err)
{
    struct listing listing = { .folder = folder, .stated = set->stated };
    bool failed = listing_read(&listing, err) || open_listed(set, &listing, err) ||
                  name_tensors(set, folder, err) || check_index(set, &listing, err);

    if (listing.dispute)
        set->dispute = arena_printf(&set->arena, "%s", listing.dispute);
    listing_free(&listing);
    return failed ? -1 : 0;
}

int shards_open_file(struct shard_set *set, const char *path, struct error *err)
{
    set->shards = arena_allocate(&set->arena, 1, sizeof *set->shards);
    if (open_shard(set, last_part(path, '/'), arena_printf(&set->arena, "%s", path), err))
        return -1;
    return name_tensors(set, path, err);
}

void shards_close(struct shard_set *set)
{
    for (size_t i = 0; i < set->count; i++) {
        input_close(&set->shards[i].file);
        json_object_put(set->shards[i].header.metadata);
    }
    free(set->tensors.items);
    table_free(&set->by_name);
    arena_free(&set->arena);
}

void shards_report(const struct shard_set *set, struct reporter *reporter)
{
    if (set->dispute)
        report_warning(reporter, "%s", set->dispute);
    if (set->phantoms.count)
        report_warning(reporter, "the index lists %s, which no shard holds; going by the shards",
                       set->phantoms.text);
}

const struct stored_tensor *shards_find(const struct shard_set *set, const char *stem,
                                        const char *suffix)
{
    char name[2 * MAX_NAME_BYTES];

    snprintf(name, sizeof name, "%s%s", stem, suffix);
    return table_get(&set->by_name, name);
}
