#include "src/calibrate/statistics_writer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/lock.h"
#include "formats/run_folder.h"

uint64_t statistics_bytes(const struct model *model)
{
    uint64_t values = model->block_count;

    for (size_t i = 0; i < model->places.count; i++)
        values += SUMMARY_VALUES + GOAL_COUNT * model->places.items[i]->width;
    return values * sizeof(float);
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
    return metadata;
}

static void add_entry(struct statistics_writer *writer, struct header_writer *header,
                      const char *owner, const char *leaf, struct shape shape)
{
    table_add(&writer->offsets, owner,
              arena_copy(&writer->arena, &header->data_size, sizeof(uint64_t)));
    header_add(header, arena_printf(&writer->arena, "%s.%s", owner, leaf), DTYPE_F32, shape);
}

/* Before we had the lock, its last holder may have given the file its final name. */
static bool lock_partial(const struct statistics_writer *writer)
{
    struct stat opened, named;

    return lock_try(writer->fd, 0, 0) != LOCK_BUSY && !fstat(writer->fd, &opened) &&
           !stat(writer->partial_path, &named) && opened.st_ino == named.st_ino;
}

static int open_partial(struct statistics_writer *writer, const void *header, struct error *err)
{
    size_t size = writer->data_offset;

    writer->is_kept = true;
    writer->fd = open(writer->partial_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (writer->fd < 0)
        return fail_errno(err, "%s: cannot write", writer->path);
    if (!lock_partial(writer))
        return fail(err, "%s: another requant is writing this; wait for it, or stop it",
                    writer->path);

    void *found = allocate(size, 1);
    writer->is_kept =
        pread(writer->fd, found, size, 0) == (ssize_t)size && !memcmp(found, header, size);
    free(found);
    if (writer->is_kept) /* an earlier run of this calibration began it */
        return 0;
    /* A bookmark must never outlive the results that it vouches for. */
    if (remove_file(arena_printf(&writer->arena, "%s" BOOKMARK_SUFFIX, writer->path), err))
        return -1;
    if (ftruncate(writer->fd, 0) || write_at(writer->fd, 0, header, size))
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
    for (size_t i = 0; i < model->places.count; i++) {
        const struct place *place = model->places.items[i];
        add_entry(writer, &header, place->name, "summary", SHAPE(arena, SUMMARY_VALUES));
        add_entry(writer, &header, place->name, "divisors", SHAPE(arena, GOAL_COUNT, place->width));
    }
    for (size_t i = 0; i < model->block_count; i++)
        add_entry(writer, &header, model->blocks[i].name, "peak", SHAPE(arena, 1));
    const void *bytes = header_finish(&header, arena, &writer->data_offset);

    writer->partial_path = arena_printf(arena, "%s" PARTIAL_SUFFIX, path);
    return open_partial(writer, bytes, err);
}

static int write_values(const struct statistics_writer *writer, const char *owner, size_t skip,
                        const void *values, size_t count, struct error *err)
{
    const uint64_t *offset = table_get(&writer->offsets, owner);

    if (write_at(writer->fd, writer->data_offset + *offset + skip * sizeof(float), values,
                 count * sizeof(float)))
        return fail_errno(err, "%s: cannot write", writer->path);
    return 0;
}

int statistics_write_place(const struct statistics_writer *writer, const struct place *place,
                           const struct place_summary *summary, struct matrix divisors,
                           struct error *err)
{
    if (write_values(writer, place->name, 0, summary, SUMMARY_VALUES, err))
        return -1;
    return write_values(writer, place->name, SUMMARY_VALUES, divisors.values,
                        divisors.rows * divisors.cols, err);
}

int statistics_write_peak(const struct statistics_writer *writer, const struct block *block,
                          float peak, struct error *err)
{
    return write_values(writer, block->name, 0, &peak, 1, err);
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
            unlink(arena_printf(&writer->arena, "%s" BOOKMARK_SUFFIX, writer->path));
            if (writer->partial_path)
                unlink(writer->partial_path);
        }
        close(writer->fd);
    }
    table_free(&writer->offsets);
    arena_free(&writer->arena);
}
