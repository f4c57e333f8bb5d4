#include "formats/shards.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ALL_HEADERS (256 * MIB)
#define USUAL_INDEX "model" INDEX_SUFFIX

/* Writes X.safetensors for each X.bin, one at a time. Tied tensors share memory, which safetensors
 * refuses, so each is cloned. */
#define PYTORCH_CONVERSION                                                                   \
    "python3 -c 'import sys, torch; from safetensors.torch import save_file; "               \
    "[save_file({k: v.contiguous().clone() for k, v in torch.load(f, \"cpu\", "              \
    "weights_only=True).items()}, f[:-3] + \"safetensors\", {\"format\": \"pt\"}) for f in " \
    "sys.argv[1:]]'"

struct index_entry {
    const char *tensor, *shard;
};

/* What a folder says that it holds. */
struct listing {
    struct arena arena;
    struct shard_set *set;
    const char *folder, *index_path;
    ARRAY(const char *) names;
    struct table seen;
    ARRAY(struct index_entry) entries;
};

bool is_shard_name(const char *name)
{
    return ends_with(name, ".safetensors") || ends_with(name, ".safetensors" COMPRESSED_SUFFIX);
}

bool is_adapter_file(const char *name)
{
    return matches_any(name,
                       LIST(ADAPTER_CONFIG_NAME, "adapter_model.safetensors", "adapter_model.bin"));
}

static const char *list_shard(struct listing *listing, const char *name)
{
    const char *kept = table_get(&listing->seen, name);

    if (!kept) {
        kept = arena_printf(&listing->arena, "%s", name);
        table_add(&listing->seen, kept, kept);
        array_push(&listing->names, kept);
    }
    return kept;
}

static int read_index_entry(struct json_cursor *cursor, const char *tensor, void *context)
{
    struct listing *listing = context;
    json_object *value;
    int status = 0;

    if (listing->entries.count == MAX_TENSORS)
        return refuse(cursor->err, "%s: over the limit of %d tensors", cursor->path, MAX_TENSORS);
    if (listing->names.count > MAX_SHARDS)
        return refuse(cursor->err, "%s: over the limit of %d shards", cursor->path, MAX_SHARDS);
    if (json_take(cursor, MAX_NAME_BYTES, &value))
        return -1;
    const char *name = json_text(value);
    if (name && is_contained_path(name)) {
        const char *shard = list_shard(listing, starts_with(name, "./") ? name + 2 : name);
        array_push(
            &listing->entries,
            (struct index_entry){ arena_copy(&listing->arena, tensor, strlen(tensor)), shard });
    } else {
        status = refuse(cursor->err,
                        "%s: %s is mapped to %s, not to a file in the folder; correct the index",
                        cursor->path, tensor, json_compact(value));
    }
    json_object_put(value);
    return status;
}

static int read_index_member(struct json_cursor *cursor, const char *key, void *listing)
{
    return text_is(key, "weight_map") ? json_walk_object(cursor, read_index_entry, listing)
                                      : json_skip(cursor);
}

static int read_index(struct json_cursor *cursor, void *listing)
{
    return json_walk_object(cursor, read_index_member, listing);
}

/* Names that start with a dot are a Mac's resource forks; "consolidated" is Mistral's second
 * copy of the weights, and counts only where there is nothing else. */
static size_t find_files(struct listing *listing, const char **names, const char *suffix,
                         const char ***found)
{
    size_t count = 0, total = 0;

    while (names[total])
        total++;
    *found = arena_allocate(&listing->arena, total + 1, sizeof **found);
    for (int second_copy = 0; second_copy < 2 && !count; second_copy++)
        for (size_t i = 0; i < total; i++)
            if (names[i][0] != '.' && ends_with(names[i], suffix) && !is_adapter_file(names[i]) &&
                starts_with(names[i], "consolidated") == second_copy)
                (*found)[count++] = names[i];
    return count;
}

/* Without an index, "model-00002-of-00005" still tells which other files there must be. */
static void list_siblings(struct listing *listing, const char *name)
{
    const char *of = strstr(name, "-of-"), *number = of;

    while (number && number > name && number[-1] >= '0' && number[-1] <= '9')
        number--;
    long total = number == of ? 0 : strtol(of + strlen("-of-"), NULL, 10);
    bool counts_from_zero = total && strtol(number, NULL, 10) == 0;
    for (long i = 1; i <= total - counts_from_zero && total <= MAX_SHARDS; i++)
        list_shard(listing, arena_printf(&listing->arena, "%.*s%0*ld%s", (int)(number - name), name,
                                         (int)(of - number), i, of));
}

static bool has_name(const char **names, const char *wanted)
{
    while (*names && !text_is(*names, wanted))
        names++;
    return *names != NULL;
}

static int list_from_index(struct listing *listing, const char *name, struct error *err)
{
    listing->index_path = arena_printf(&listing->arena, "%s/%s", listing->folder, name);
    if (json_visit_file(listing->index_path, read_index, listing, err))
        return -1;
    if (!listing->names.count)
        return refuse(err, "%s: no tensors under \"weight_map\"; remove this index",
                      listing->index_path);
    return 0;
}

static const char *first_missing(struct listing *listing)
{
    for (size_t i = 0; i < listing->names.count; i++) {
        const char *name = listing->names.items[i];
        const char *path = arena_printf(&listing->arena, "%s/%s", listing->folder, name);
        if (!path_exists(plain_or_compressed(path, &listing->arena)))
            return name;
    }
    return NULL;
}

/* transformers takes model.safetensors before an index, and vLLM takes only what the index names.
 * Saving a model whole over its shards leaves the index behind. */
static int list_index_or_lone_shard(struct listing *listing, struct error *err)
{
    if (list_from_index(listing, USUAL_INDEX, err))
        return refuse(err, "or if " LONE_SHARD_NAME " is the whole model, remove the index");
    if (table_get(&listing->seen, LONE_SHARD_NAME))
        return 0;
    const char *missing = first_missing(listing);
    if (!missing) {
        listing->set->dispute = arena_printf(
            &listing->set->arena,
            "%s has two sets of weights: reading the shards that its index names, as vLLM does. "
            "transformers would load " LONE_SHARD_NAME "; for that one, move the index away",
            listing->folder);
        return 0;
    }
    listing->set->dispute =
        arena_printf(&listing->set->arena,
                     "%s is stale (%s is missing): reading " LONE_SHARD_NAME
                     ", as transformers does. vLLM would "
                     "follow the index, so remove it before serving that folder",
                     listing->index_path, missing);
    listing->names.count = listing->entries.count = 0;
    array_push(&listing->names, LONE_SHARD_NAME);
    return 0;
}

static int refuse_without_shards(struct listing *listing, const char **names, struct error *err)
{
    const char *folder = listing->folder, *files = NULL;

    for (const char **name = names; *name; name++)
        if (matches_any(*name, LIST("pytorch_model-*.bin")))
            files = "pytorch_model-*.bin";
    if (has_name(names, "pytorch_model.bin"))
        files = "pytorch_model.bin";
    if (files)
        return refuse(err,
                      "%s: no .safetensors files here, and PyTorch's .bin files are not read. This "
                      "command writes safetensors beside them, and needs Python's torch and "
                      "safetensors; then try again:\n" PYTORCH_CONVERSION " %s/%s",
                      folder, shell_quoted(folder, &listing->arena), files);
    if (has_name(names, ADAPTER_CONFIG_NAME) || has_name(names, "adapter_model.safetensors"))
        return refuse(err,
                      "%s: holds an adapter, and no model; give its base model "
                      "(base_model_name_or_path in " ADAPTER_CONFIG_NAME
                      "), or first merge the two "
                      "with PEFT's merge_and_unload()",
                      folder);
    return refuse(err,
                  "%s: no .safetensors files here; give the folder that has the model's weights "
                  "(GGUF and ONNX files are not read)",
                  folder);
}

static int list_shards(struct listing *listing, const char *stated, struct error *err)
{
    const char **names = list_folder(listing->folder, &listing->arena, err), **indexes, **files;

    if (!names)
        return -1;
    for (const char **name = names; *name; name++)
        if (ends_with(*name, ".safetensors" COMPRESSED_SUFFIX))
            *name = arena_copy(&listing->arena, *name, strlen(*name) - strlen(COMPRESSED_SUFFIX));
    size_t index_count = find_files(listing, names, INDEX_SUFFIX, &indexes);
    size_t file_count = find_files(listing, names, ".safetensors", &files);
    bool has_lone_shard = has_name(files, LONE_SHARD_NAME);

    if (stated && !has_name(names, stated))
        stated = NULL;
    if (stated && ends_with(stated, INDEX_SUFFIX))
        return list_from_index(listing, stated, err);
    if (stated && is_shard_name(stated) && !text_is(stated, LONE_SHARD_NAME)) {
        list_shard(listing, stated);
        return 0;
    }
    if (has_name(indexes, USUAL_INDEX))
        return has_lone_shard ? list_index_or_lone_shard(listing, err)
                              : list_from_index(listing, USUAL_INDEX, err);
    if (has_lone_shard) {
        list_shard(listing, LONE_SHARD_NAME);
        return 0;
    }
    if (index_count > 1)
        return refuse(err, "%s: has two indexes, %s and %s; move the unwanted one away",
                      listing->folder, indexes[0], indexes[1]);
    if (index_count)
        return list_from_index(listing, indexes[0], err);
    if (!file_count)
        return refuse_without_shards(listing, names, err);
    for (size_t i = 0; i < file_count; i++)
        list_shard(listing, files[i]);
    list_siblings(listing, files[0]);
    return 0;
}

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
        if (status && (set->tensors.count == MAX_TENSORS ||
                       (set->shards[0].file.remote && err->blame == BLAME_SYSTEM)))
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
    struct listing listing = { .set = set, .folder = folder };
    bool failed = list_shards(&listing, set->stated, err) || open_listed(set, &listing, err) ||
                  name_tensors(set, folder, err) || check_index(set, &listing, err);

    free(listing.names.items);
    free(listing.entries.items);
    table_free(&listing.seen);
    arena_free(&listing.arena);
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

void index_begin(struct index_writer *writer, uint64_t tensor_bytes)
{
    writer->count = 0;
    fprintf(text_stream_open(&writer->stream),
            "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n  \"weight_map\": {",
            tensor_bytes);
}

void index_add(struct index_writer *writer, const char *tensor, const char *shard)
{
    FILE *out = writer->stream.file;

    fputs(writer->count++ ? ",\n    " : "\n    ", out);
    json_write_string(out, tensor);
    fputs(": ", out);
    json_write_string(out, shard);
}

const char *index_finish(struct index_writer *writer, struct arena *arena)
{
    fputs("\n  }\n}\n", writer->stream.file);
    return text_stream_close(&writer->stream, arena);
}
