#include "src/calibrate/work_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { MAX_KEY = MAX_NAME_BYTES + 32, MAX_COLUMNS = 1 << 20 };

/* As it lies in memory; RUN_VERSION covers it.  */
struct record_header {
    uint32_t dtype, key_size, rows, cols;
};

static size_t make_key(char key[MAX_KEY], const char *tensor, uint64_t first_row)
{
    return snprintf(key, MAX_KEY, "%s %" PRIu64, tensor, first_row);
}

static uint64_t value_bytes(const struct work_record *record)
{
    return record->rows * record->cols * dtype_bytes(record->dtype);
}

static uint64_t scale_bytes(const struct work_record *record)
{
    return record->dtype == DTYPE_I8 ? record->rows * sizeof(float) : 0;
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

int work_writer_add(struct work_writer *writer, const char *tensor, uint64_t first_row,
                    struct work_record *record, struct error *err)
{
    char key[MAX_KEY];
    struct record_header header = { record->dtype, make_key(key, tensor, first_row), record->rows,
                                    record->cols };
    uint64_t start = writer->size;

    record->offset = start + sizeof header + header.key_size;
    writer->size = record->offset + value_bytes(record) + scale_bytes(record);
    if (put(writer, start, &header, 1, sizeof header, err))
        return -1;
    return put(writer, start + sizeof header, key, 1, header.key_size, err);
}

int work_writer_put(struct work_writer *writer, const struct work_record *record,
                    uint64_t first_row, size_t rows, const void *values, const float *scales,
                    struct error *err)
{
    uint64_t row_bytes = record->cols * dtype_bytes(record->dtype);

    if (put(writer, record->offset + first_row * row_bytes, values, rows, row_bytes, err))
        return -1;
    return scales ? put(writer, record->offset + value_bytes(record) + first_row * sizeof *scales,
                        scales, rows, sizeof *scales, err)
                  : 0;
}

int work_writer_sync(const struct work_writer *writer, struct error *err)
{
    return sync_and_evict(writer->fd) ? fail_errno(err, "%s: cannot sync", writer->path) : 0;
}

int work_writer_finish(struct work_writer *writer, struct error *err)
{
    if (work_writer_add(writer, "", 0, &(struct work_record){ .dtype = DTYPE_F32 }, err) ||
        put(writer, writer->size, &(uint64_t){ writer->checksum }, 1, sizeof(uint64_t), err))
        return -1;
    return work_writer_sync(writer, err);
}

uint64_t work_file_size(const char *path)
{
    struct stat status;
    return stat(path, &status) ? 0 : status.st_size;
}

static const struct stored_tensor *store(struct work_file *work, struct stored_tensor stored)
{
    return arena_copy(&work->arena, &stored, sizeof stored);
}

static void add_tensor(struct work_file *work, const char *key, struct work_record record)
{
    struct tensor *tensor = arena_allocate(&work->arena, 1, sizeof *tensor);
    const char *name = arena_copy(&work->arena, key, strcspn(key, " "));
    struct shape shape = SHAPE(&work->arena, record.rows, record.cols);
    uint64_t size = value_bytes(&record);

    *tensor = (struct tensor){
        .name = name,
        .shape = shape,
        .rows = record.rows,
        .cols = record.cols,
        .data = store(work, (struct stored_tensor){ name, record.dtype, shape, record.offset, size,
                                                    &work->file }),
        .storage = record.dtype == DTYPE_I8 ? STORAGE_BYTES : STORAGE_PLAIN,
        .code = record.dtype == DTYPE_I8 ? CODE_INT8 : CODE_FLOAT,
        .grid = { record.rows, { 1, record.cols }, record.rows, 1 },
    };
    if (record.dtype == DTYPE_I8)
        tensor->scale = store(work, (struct stored_tensor){
                                        name, DTYPE_F32, SHAPE(&work->arena, record.rows),
                                        record.offset + size, scale_bytes(&record), &work->file });
    table_add(&work->by_key, key, tensor);
}

static int damaged(const struct work_file *work, struct error *err)
{
    return refuse(err, "%s: is damaged or cut short", work->file.path);
}

static int add_to_checksum(const struct work_file *work, uint64_t offset, uint64_t count,
                           size_t size, uint64_t *checksum, struct error *err)
{
    size_t step = MAX(MIB / MAX(size, 1), 1);
    void *items = allocate(step, size + 1);
    int status = offset + count * size > work->file.size ? damaged(work, err) : 0;

    for (uint64_t first = 0; first < count && !status; first += step) {
        size_t n = MIN(count - first, step);
        status = input_read(&work->file, offset + first * size, items, n * size, err);
        *checksum += checksum_of(offset + first * size, items, n, size);
    }
    free(items);
    input_advise(&work->file, offset, offset + count * size, POSIX_FADV_DONTNEED);
    return status;
}

/* Moves the mark past the record. Returns whether it held a tensor, or -1. */
static int read_record(struct work_file *work, struct work_mark *mark, struct error *err)
{
    struct record_header header;
    uint64_t *sum = &mark->checksum, key_offset = mark->size + sizeof header;

    if (add_to_checksum(work, mark->size, 1, sizeof header, sum, err) ||
        input_read(&work->file, mark->size, &header, sizeof header, err))
        return -1;
    if (header.key_size >= MAX_KEY || header.cols > MAX_COLUMNS ||
        (header.dtype != DTYPE_I8 && !is_plain_float(header.dtype)))
        return damaged(work, err);
    struct work_record record = { header.dtype, header.rows, header.cols,
                                  key_offset + header.key_size };
    char *key = arena_allocate(&work->arena, header.key_size + 1, 1);
    if (add_to_checksum(work, key_offset, 1, header.key_size, sum, err) ||
        input_read(&work->file, key_offset, key, header.key_size, err) ||
        add_to_checksum(work, record.offset, record.rows, record.cols * dtype_bytes(record.dtype),
                        sum, err) ||
        add_to_checksum(work, record.offset + value_bytes(&record),
                        scale_bytes(&record) / sizeof(float), sizeof(float), sum, err))
        return -1;
    mark->size = record.offset + value_bytes(&record) + scale_bytes(&record);
    if (record.rows)
        add_tensor(work, key, record);
    return record.rows > 0;
}

int work_file_open(struct work_file *work, const char *path, struct error *err)
{
    struct work_mark mark = { 0 };
    uint64_t stored;
    int status = input_open(&work->file, path, err) ? -1 : 1;

    while (status > 0)
        status = read_record(work, &mark, err);
    if (status)
        return -1;
    if (mark.size + sizeof stored != work->file.size)
        return damaged(work, err);
    if (input_read(&work->file, mark.size, &stored, sizeof stored, err))
        return -1;
    return stored == mark.checksum ? 0 : damaged(work, err);
}

void work_file_close(struct work_file *work)
{
    input_close(&work->file);
    table_free(&work->by_key);
    arena_free(&work->arena);
}

const struct tensor *work_file_find(const struct work_file *work, const char *tensor,
                                    uint64_t first_row)
{
    char key[MAX_KEY];

    make_key(key, tensor, first_row);
    return table_get(&work->by_key, key);
}
