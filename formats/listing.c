#include "formats/listing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/seekable.h"
#include "formats/safetensors.h"

bool is_shard_name(const char *name)
{
    return ends_with(name, ".safetensors") || ends_with(name, ".safetensors" PACKED_SUFFIX);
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
    if (name && is_contained_path(name))
        array_push(&listing->entries,
                   (struct index_entry){ arena_copy(&listing->arena, tensor, strlen(tensor)),
                                         list_shard(listing, name + 2 * starts_with(name, "./")) });
    else
        status = refuse(cursor->err,
                        "%s: %s is mapped to %s, not to a file in the folder; correct the index",
                        cursor->path, tensor, json_compact(value));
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
        return refuse(err, "%s: no tensors under \"weight_map\"; download it again",
                      listing->index_path);
    return 0;
}

int listing_read(struct listing *listing, struct error *err)
{
    const char **names = list_folder(listing->folder, &listing->arena, err), **indexes, **files;

    if (!names)
        return -1;
    for (const char **name = names; *name; name++)
        if (ends_with(*name, ".safetensors" PACKED_SUFFIX))
            *name = arena_copy(&listing->arena, *name, strlen(*name) - strlen(PACKED_SUFFIX));
    size_t index_count = find_files(listing, names, INDEX_SUFFIX, &indexes);
    size_t file_count = find_files(listing, names, ".safetensors", &files);

    if (has_name(indexes, "model" INDEX_SUFFIX))
        return list_from_index(listing, "model" INDEX_SUFFIX, err);
    if (has_name(files, "model.safetensors")) {
        list_shard(listing, "model.safetensors");
        return 0;
    }
    if (index_count > 1)
        return refuse(err, "%s: has two indexes, %s and %s; move the unwanted one away",
                      listing->folder, indexes[0], indexes[1]);
    if (index_count)
        return list_from_index(listing, indexes[0], err);
    if (!file_count)
        return refuse(err,
                      "%s: no .safetensors files here; give the model's own folder (PyTorch .bin "
                      "and GGUF files are not read: get the safetensors release)",
                      listing->folder);
    for (size_t i = 0; i < file_count; i++)
        list_shard(listing, files[i]);
    list_siblings(listing, files[0]);
    return 0;
}

void listing_free(struct listing *listing)
{
    free(listing->names.items);
    free(listing->entries.items);
    table_free(&listing->seen);
    arena_free(&listing->arena);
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
