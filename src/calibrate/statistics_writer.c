#include "src/calibrate/statistics_writer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "formats/run_folder.h"

/* A tensor of the file. */
struct entry {
    size_t index;
    uint64_t offset, size; /* from the start of the data */
};

enum { ENTRY_SUMMARY, ENTRY_DIVISORS, INPUT_ENTRIES };
enum { ENTRY_PEAK, ENTRY_CACHE /* of size 0 if there is none */, SUBLAYER_ENTRIES };

uint64_t statistics_bytes(const struct model *model)
{
    uint64_t values = SENSITIVITY_VALUES * model->groups.count;
    uint64_t checksums = INPUT_ENTRIES * model->inputs.count + model->groups.count + 1;

    for (size_t i = 0; i < calibrated_sublayers(model); i++) {
        const struct linear *keys = cache_keys_of(&model->sublayers[i]);
        values += 1 + (keys ? CACHE_HALVES * keys->rows : 0);
        checksums += keys ? 2 : 1;
    }
    for (size_t i = 0; i < model->inputs.count; i++)
        values += SUMMARY_VALUES + GOAL_COUNT * model->inputs.items[i]->width;
    return values * sizeof(float) + checksums * sizeof(uint64_t);
}

static json_object *metadata_for(const struct provenance *provenance, struct arena *arena)
{
    json_object *metadata = must(json_object_new_object());

    json_set_string(metadata, VERSION_KEY, STATISTICS_VERSION);
    json_set_string(metadata, MODEL_KEY, hash_text(provenance->model_hash).text);
    json_set_string(metadata, TEXT_KEY, hash_text(provenance->text_hash).text);
    json_set_string(metadata, OWN_METADATA "samples",
                    arena_printf(arena, "%zu", provenance->samples));
    json_set_string(metadata, OWN_METADATA "tokens",
                    arena_printf(arena, "%zu", provenance->tokens));
    if (provenance->measures_closely)
        json_set_string(metadata, SENSITIVITY_KEY, "close");
    if (provenance->precision == PRECISION_BF16)
        json_set_string(metadata, PRECISION_KEY, "bf16");
    return metadata;
}

static struct entry add_entry(struct statistics_writer *writer, struct header_writer *header,
                              const char *owner, const char *leaf, struct shape shape)
{
    uint64_t offset = header->data_size;

    header_add(header, arena_printf(&writer->arena, "%s.%s", owner, leaf), DTYPE_F32, shape);
    return (struct entry){ writer->count++, offset, header->data_size - offset };
}

static void add_entries(struct statistics_writer *writer, struct header_writer *header,
                        const struct model *model)
{
    struct arena *arena = &writer->arena;

    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        struct entry *entries = arena_allocate(arena, INPUT_ENTRIES, sizeof *entries);
        entries[ENTRY_SUMMARY] =
            add_entry(writer, header, input->name, "summary", SHAPE(arena, SUMMARY_VALUES));
        entries[ENTRY_DIVISORS] = add_entry(writer, header, input->name, "divisors",
                                            SHAPE(arena, GOAL_COUNT, input->width));
        table_add(&writer->entries, input->name, entries);
    }
    for (size_t i = 0; i < calibrated_sublayers(model); i++) {
        const char *name = model->sublayers[i].name;
        const struct linear *keys = cache_keys_of(&model->sublayers[i]);
        struct entry *entries = arena_allocate(arena, SUBLAYER_ENTRIES, sizeof *entries);
        entries[ENTRY_PEAK] = add_entry(writer, header, name, "peak", SHAPE(arena, 1));
        if (keys)
            entries[ENTRY_CACHE] =
                add_entry(writer, header, name, "cache", SHAPE(arena, CACHE_HALVES, keys->rows));
        table_add(&writer->entries, name, entries);
    }
    writer->group_count = model->groups.count;
    writer->of_groups = arena_allocate(arena, writer->group_count, sizeof *writer->of_groups);
    for (size_t i = 0; i < writer->group_count; i++)
        writer->of_groups[i] = add_entry(writer, header, model->groups.items[i], "sensitivity",
                                         SHAPE(arena, SENSITIVITY_VALUES));
    writer->checksums_offset = header->data_size;
    header_add(header, CHECKSUMS_NAME, DTYPE_I64, SHAPE(arena, writer->count + 1));
}

static uint64_t checksum_offset(const struct statistics_writer *writer, size_t index)
{
    return writer->data_offset + writer->checksums_offset + index * sizeof(uint64_t);
}

static int write_checksum(const struct statistics_writer *writer, size_t index, uint64_t checksum)
{
    return write_at(writer->fd, checksum_offset(writer, index), &checksum, sizeof checksum);
}

static bool has_checksum(const struct statistics_writer *writer, size_t index, uint64_t checksum)
{
    uint64_t stored;

    return pread(writer->fd, &stored, sizeof stored, (off_t)checksum_offset(writer, index)) ==
               sizeof stored &&
           stored == checksum;
}

/* Whether an earlier run of this calibration began the file. The header's checksum ends it. */
static bool has_header(const struct statistics_writer *writer, const void *header)
{
    size_t size = writer->data_offset;
    void *found = allocate(size, 1);
    bool is_same =
        pread(writer->fd, found, size, 0) == (ssize_t)size && !memcmp(found, header, size);

    free(found);
    return is_same && has_checksum(writer, writer->count, writer->header_checksum) &&
           lseek(writer->fd, 0, SEEK_END) == (off_t)checksum_offset(writer, writer->count + 1);
}

static int open_partial(struct statistics_writer *writer, const void *header, struct error *err)
{
    writer->is_kept = true;
    writer->fd = open(writer->partial_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (writer->fd < 0)
        return fail_errno(err, "%s: cannot write", writer->path);
    if (!lock_named(writer->fd, writer->partial_path))
        return fail(err, "%s: another requant is writing this; wait for it, or stop it",
                    writer->path);

    unlink(arena_printf(&writer->arena, "%s" RESUME_SUFFIX PARTIAL_SUFFIX, writer->path));
    writer->is_kept = has_header(writer, header);
    if (writer->is_kept)
        return 0;
    /* A resume point must never outlive the results that it vouches for. */
    if (remove_file(arena_printf(&writer->arena, "%s" RESUME_SUFFIX, writer->path), err))
        return -1;
    if (ftruncate(writer->fd, 0) || write_at(writer->fd, 0, header, writer->data_offset) ||
        write_checksum(writer, writer->count, writer->header_checksum))
        return fail_errno(err, "%s: cannot write", writer->path);
    return 0;
}

int statistics_create(struct statistics_writer *writer, const char *path, const struct model *model,
                      const struct provenance *provenance, struct error *err)
{
    *writer = (struct statistics_writer){ .path = path, .fd = -1 };
    struct arena *arena = &writer->arena;
    json_object *metadata = metadata_for(provenance, arena);
    struct header_writer header;

    header_begin(&header, metadata);
    json_object_put(metadata);
    add_entries(writer, &header, model);
    const char *bytes = header_finish(&header, arena, &writer->data_offset);

    /* As in a header_summary: of all that follows the length. */
    writer->header_checksum =
        XXH3_64bits(bytes + sizeof(uint64_t), writer->data_offset - sizeof(uint64_t));
    writer->partial_path = arena_printf(arena, "%s" PARTIAL_SUFFIX, path);
    return open_partial(writer, bytes, err);
}

static int write_entry(const struct statistics_writer *writer, const struct entry *entry,
                       const void *values, struct error *err)
{
    uint64_t checksum =
        statistics_checksum(writer->header_checksum, entry->index, values, entry->size);

    if (write_at(writer->fd, writer->data_offset + entry->offset, values, entry->size) ||
        write_checksum(writer, entry->index, checksum))
        return fail_errno(err, "%s: cannot write", writer->path);
    return 0;
}

int statistics_write_input(const struct statistics_writer *writer, const struct linear_input *input,
                           const struct input_summary *summary, struct matrix divisors,
                           struct error *err)
{
    const struct entry *entries = table_get(&writer->entries, input->name);

    if (write_entry(writer, &entries[ENTRY_SUMMARY], summary, err))
        return -1;
    return write_entry(writer, &entries[ENTRY_DIVISORS], divisors.values, err);
}

int statistics_write_peaks(const struct statistics_writer *writer, const struct sublayer *sublayer,
                           float peak, const float *of_cache, struct error *err)
{
    const struct entry *entries = table_get(&writer->entries, sublayer->name);

    if (of_cache && write_entry(writer, &entries[ENTRY_CACHE], of_cache, err))
        return -1;
    return write_entry(writer, &entries[ENTRY_PEAK], &peak, err);
}

int statistics_write_sensitivities(const struct statistics_writer *writer,
                                   const struct sensitivity *sensitivities, struct error *err)
{
    for (size_t i = 0; i < writer->group_count; i++)
        if (write_entry(writer, &writer->of_groups[i], &sensitivities[i], err))
            return -1;
    return 0;
}

static bool reread_entry(const struct statistics_writer *writer, const struct entry *entry,
                         void *values)
{
    bool is_read = pread(writer->fd, values, entry->size,
                         (off_t)(writer->data_offset + entry->offset)) == (ssize_t)entry->size;
    uint64_t checksum =
        statistics_checksum(writer->header_checksum, entry->index, values, entry->size);

    return is_read && has_checksum(writer, entry->index, checksum);
}

bool statistics_reread_sensitivities(const struct statistics_writer *writer,
                                     struct sensitivity *sensitivities)
{
    for (size_t i = 0; i < writer->group_count; i++)
        if (!reread_entry(writer, &writer->of_groups[i], &sensitivities[i]))
            return false;
    return true;
}

static bool has_entry(const struct statistics_writer *writer, const struct entry *entry)
{
    void *values = allocate(entry->size, 1);
    bool is_there = reread_entry(writer, entry, values);

    free(values);
    return is_there;
}

bool statistics_has_sublayers(const struct statistics_writer *writer, const struct model *model,
                              size_t sublayers)
{
    for (size_t i = 0; i < sublayers; i++) {
        const struct entry *entries = table_get(&writer->entries, model->sublayers[i].name);
        if (!has_entry(writer, &entries[ENTRY_PEAK]) ||
            (entries[ENTRY_CACHE].size && !has_entry(writer, &entries[ENTRY_CACHE])))
            return false;
    }
    /* Inputs are in the order of their sublayers, and have names inside theirs. */
    for (size_t i = 0; !starts_with(model->inputs.items[i]->name, model->sublayers[sublayers].name);
         i++) {
        const struct entry *entries = table_get(&writer->entries, model->inputs.items[i]->name);
        if (!has_entry(writer, &entries[ENTRY_SUMMARY]) ||
            !has_entry(writer, &entries[ENTRY_DIVISORS]))
            return false;
    }
    return true;
}

int statistics_sync(const struct statistics_writer *writer, struct error *err)
{
    return fsync(writer->fd) ? fail_errno(err, "%s: cannot sync", writer->path) : 0;
}

int statistics_commit(struct statistics_writer *writer, struct error *err)
{
    if (statistics_sync(writer, err) || rename_durably(writer->partial_path, writer->path, err))
        return -1;
    writer->is_kept = false;
    writer->partial_path = NULL; /* the name is free for another run */
    return 0;
}

void statistics_writer_close(struct statistics_writer *writer)
{
    if (writer->path && writer->fd >= 0) {
        if (!writer->is_kept) {
            unlink(arena_printf(&writer->arena, "%s" RESUME_SUFFIX, writer->path));
            if (writer->partial_path)
                unlink(writer->partial_path);
        }
        close(writer->fd);
    }
    table_free(&writer->entries);
    arena_free(&writer->arena);
}
