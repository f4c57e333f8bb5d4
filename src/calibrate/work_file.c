#include "src/calibrate/work_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "formats/dialects/compressed_tensors.h"
#include "formats/dialects/packed.h"

enum { MAX_NAME = 2 * MAX_NAME_BYTES, MAX_COLUMNS = 1 << 20 };

/* As it lies in memory; RUN_VERSION covers it. */
struct record_header {
    uint16_t dtype, group;
    uint32_t name_size, rows, cols;
};

static uint64_t row_bytes(const struct work_record *record)
{
    return record->dtype == WORK_INT4 ? record->cols / 2
                                      : record->cols * dtype_bytes(record->dtype);
}

static uint64_t value_bytes(const struct work_record *record)
{
    return record->rows * row_bytes(record);
}

static uint64_t row_scales(const struct work_record *record)
{
    if (is_plain_float(record->dtype))
        return 0;
    return record->group ? divide_up(record->cols, record->group) : 1;
}

static uint64_t scale_bytes(const struct work_record *record)
{
    return record->rows * row_scales(record) * sizeof(float);
}

/* Of items that lie one after another from `offset` on. */
static uint64_t checksum_of(uint64_t offset, const void *items, size_t count, size_t size)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < count; i++)
        sum += XXH3_64bits_withSeed((const char *)items + i * size, size, offset + i * size);
    return sum;
}

int work_writer_open(struct work_writer *writer, const char *path, struct work_mark mark,
                     struct error *err)
{
    *writer =
        (struct work_writer){ path, open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666),
                              mark.size, mark.checksum };
    if (writer->fd < 0 || ftruncate(writer->fd, (off_t)mark.size))
        return fail_errno(err, "%s: cannot write", path);
    return 0;
}

void work_writer_close(struct work_writer *writer)
{
    if (writer->path && writer->fd >= 0)
        close(writer->fd);
    writer->fd = -1;
}

static int put(struct work_writer *writer, uint64_t offset, const void *items, size_t count,
               size_t size, struct error *err)
{
    writer->checksum += checksum_of(offset, items, count, size);
    return write_at(writer->fd, offset, items, count * size)
               ? fail_errno(err, "%s: cannot write", writer->path)
               : 0;
}

int work_writer_add(struct work_writer *writer, const char *name, struct work_record *record,
                    struct error *err)
{
    struct record_header header = { record->dtype, record->group, strlen(name), record->rows,
                                    record->cols };
    uint64_t before_values = sizeof header + header.name_size;
    uint64_t start =
        atomic_fetch_add(&writer->size, before_values + value_bytes(record) + scale_bytes(record));

    record->offset = start + before_values;
    if (put(writer, start, &header, 1, sizeof header, err))
        return -1;
    return put(writer, start + sizeof header, name, 1, header.name_size, err);
}

int work_writer_put(struct work_writer *writer, const struct work_record *record,
                    uint64_t first_row, size_t rows, const void *values, const float *scales,
                    struct error *err)
{
    uint64_t size = row_bytes(record), scale_size = row_scales(record) * sizeof *scales;
    uint64_t scale_offset = record->offset + value_bytes(record) + first_row * scale_size;

    if (put(writer, record->offset + first_row * size, values, rows, size, err))
        return -1;
    return scales ? put(writer, scale_offset, scales, rows, scale_size, err) : 0;
}

int work_writer_sync(const struct work_writer *writer, struct error *err)
{
    return sync_and_evict(writer->fd) ? fail_errno(err, "%s: cannot sync", writer->path) : 0;
}

int work_writer_finish(struct work_writer *writer, struct error *err)
{
    if (work_writer_add(writer, "", &(struct work_record){ .dtype = DTYPE_F32 }, err) ||
        put(writer, writer->size, &(uint64_t){ writer->checksum }, 1, sizeof(uint64_t), err))
        return -1;
    return work_writer_sync(writer, err);
}

uint64_t work_file_size(const char *path)
{
    struct stat status;
    return stat(path, &status) ? 0 : status.st_size;
}

static const struct stored_tensor *stored_at(struct checkpoint *work, const char *name,
                                             enum dtype dtype, struct shape shape, uint64_t offset)
{
    struct stored_tensor stored = { name,
                                    dtype,
                                    shape,
                                    offset,
                                    shape_elements(shape) * dtype_bytes(dtype),
                                    &work->shards.shards[0].file };

    return arena_copy(&work->arena, &stored, sizeof stored);
}

static void add_tensor(struct checkpoint *work, const char *name, struct work_record record)
{
    struct arena *arena = &work->arena;
    struct shape stored = SHAPE(arena, record.rows, row_bytes(&record) / dtype_bytes(record.dtype));
    struct tensor tensor = { name, SHAPE(arena, record.rows, record.cols), record.rows, record.cols,
                             .data = stored_at(work, name, record.dtype, stored, record.offset) };

    if (row_scales(&record)) {
        bool is_int4 = record.dtype == WORK_INT4;
        tensor.storage = is_int4 ? STORAGE_PACKED : STORAGE_BYTES;
        tensor.code = is_int4 ? CODE_INT4 : CODE_INT8;
        tensor.packing = is_int4 ? &compressed_tensors_int4 : NULL;
        tensor.scale =
            stored_at(work, name, DTYPE_F32, SHAPE(arena, record.rows, row_scales(&record)),
                      record.offset + value_bytes(&record));
        set_groups(&tensor, record.group ? record.group : record.cols);
    }
    array_push(&work->tensors, tensor);
}

static int damaged(const struct input_file *file, struct error *err)
{
    return refuse(err, "%s: is damaged or cut short", file->path);
}

static int add_to_checksum(const struct input_file *file, uint64_t offset, uint64_t count,
                           size_t size, uint64_t *checksum, struct error *err)
{
    size_t step = MAX(MIB / MAX(size, 1), 1);
    void *items = allocate(step, size + 1);
    int status = offset + count * size > file->size ? damaged(file, err) : 0;

    for (uint64_t first = 0; first < count && !status; first += step) {
        size_t n = MIN(count - first, step);
        status = input_read(file, offset + first * size, items, n * size, err);
        *checksum += checksum_of(offset + first * size, items, n, size);
    }
    free(items);
    input_advise(file, offset, offset + count * size, POSIX_FADV_DONTNEED);
    return status;
}

/* Moves the mark past the record. Returns whether it held a tensor, or -1. */
static int read_record(struct checkpoint *work, struct work_mark *mark, struct error *err)
{
    const struct input_file *file = &work->shards.shards[0].file;
    struct record_header header;
    uint64_t *sum = &mark->checksum, name_offset = mark->size + sizeof header;

    if (add_to_checksum(file, mark->size, 1, sizeof header, sum, err) ||
        input_read(file, mark->size, &header, sizeof header, err))
        return -1;
    if (header.name_size >= MAX_NAME || header.cols > MAX_COLUMNS ||
        (header.rows && !header.cols) ||
        (header.dtype != DTYPE_I8 && header.dtype != WORK_INT4 && !is_plain_float(header.dtype)))
        return damaged(file, err);
    struct work_record record = { header.dtype, header.rows, header.cols, header.group,
                                  name_offset + header.name_size };
    char *name = arena_allocate(&work->arena, header.name_size + 1, 1);
    if (add_to_checksum(file, name_offset, 1, header.name_size, sum, err) ||
        input_read(file, name_offset, name, header.name_size, err) ||
        add_to_checksum(file, record.offset, record.rows, row_bytes(&record), sum, err) ||
        add_to_checksum(file, record.offset + value_bytes(&record),
                        row_scales(&record) ? record.rows : 0, row_scales(&record) * sizeof(float),
                        sum, err))
        return -1;
    mark->size = record.offset + value_bytes(&record) + scale_bytes(&record);
    if (record.rows)
        add_tensor(work, name, record);
    return record.rows > 0;
}

static int read_records(struct checkpoint *work, struct error *err)
{
    const struct input_file *file = &work->shards.shards[0].file;
    struct work_mark mark = { 0 };
    uint64_t stored;
    int status = 1;

    while (status > 0)
        status = read_record(work, &mark, err);
    if (status)
        return -1;
    if (mark.size + sizeof stored != file->size)
        return damaged(file, err);
    if (input_read(file, mark.size, &stored, sizeof stored, err))
        return -1;
    for (size_t i = 0; i < work->tensors.count; i++)
        table_add(&work->by_name, work->tensors.items[i].name, &work->tensors.items[i]);
    return stored == mark.checksum ? 0 : damaged(file, err);
}

struct checkpoint *work_file_open(const char *path, struct error *err)
{
    struct checkpoint *work = allocate(1, sizeof *work);
    struct shard_set *set = &work->shards;

    work->path = path;
    set->shards = arena_allocate(&set->arena, 1, sizeof *set->shards);
    set->count = 1;
    if (!input_open(&set->shards[0].file, path, err) && !read_records(work, err))
        return work;
    checkpoint_close(work);
    return NULL;
}
