#include "src/stream/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/file.h"
#include "formats/manifest.h"

/* Direct writes must be whole blocks; this suits every block and page size in use. */
#define DIRECT_ALIGNMENT (64 * KIB)

static bool is_small(uint64_t size)
{
    return size < WINDOW_BYTES;
}

uint64_t output_padded_size(uint64_t size)
{
    return is_small(size) ? size : round_up(size, DIRECT_ALIGNMENT);
}

/* Writes into reserved space run in parallel, while writes that extend a file take turns. In
 * memory, though, reserving is itself half of the work, and the other workers would wait for it. */
static int reserve(int fd, uint64_t size)
{
    struct statfs system;

    if ((fstatfs(fd, &system) == 0 && system.f_type == TMPFS_MAGIC) ||
        fallocate(fd, 0, 0, (off_t)size) == 0)
        return 0;
    /* Other errors only say that this file system cannot reserve. */
    return errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO ? -1 : 0;
}

void output_init(struct output *output, const char *path, const char *label, uint64_t size,
                 bool is_compressed)
{
    *output = (struct output){ path, label, size, .fd = -1 };
    if (is_compressed)
        output->frames = allocate(window_count(size), sizeof *output->frames);
    pthread_mutex_init(&output->lock, NULL);
    pthread_cond_init(&output->turn, NULL);
}

static void discard(struct output *output)
{
    close(output->fd);
    output->fd = -1;
    unlink(output->path);
}

void output_release(struct output *output)
{
    if (output->fd >= 0)
        discard(output);
    pthread_mutex_destroy(&output->lock);
    pthread_cond_destroy(&output->turn);
    free(output->frames);
}

int output_create(struct output *output, struct error *err)
{
    output->fd = open(output->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (output->fd < 0)
        return fail_errno(err, "%s: cannot create", output->label);
    if (output->frames || is_small(output->size))
        return 0;
    atomic_store(&output->is_direct, fcntl(output->fd, F_SETFL, O_DIRECT) == 0);
    if (reserve(output->fd, output_padded_size(output->size))) {
        error_add_errno(err, "%s: cannot reserve %" PRIu64 " bytes", output->label, output->size);
        discard(output);
        return -1;
    }
    return 0;
}

static int write_buffered(const struct output *output, uint64_t offset, const uint8_t *bytes,
                          size_t size)
{
    if (write_at(output->fd, offset, bytes, size))
        return -1;
    /* Starts the disk now, instead of at the closing sync; and drops what it has written by now. */
    sync_file_range(output->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    if (offset)
        posix_fadvise(output->fd, 0, (off_t)offset, POSIX_FADV_DONTNEED);
    return 0;
}

static int write_bytes(struct output *output, uint64_t offset, uint8_t *bytes, size_t size,
                       struct error *err)
{
    bool is_direct = atomic_load(&output->is_direct);
    int status = 0;

    if (is_direct) {
        size_t padded = round_up(size, DIRECT_ALIGNMENT);
        memset(bytes + size, 0, padded - size);
        status = write_at(output->fd, offset, bytes, padded);
        /* Some file systems take the flag and then refuse the write. */
        if (status && errno == EINVAL && fcntl(output->fd, F_SETFL, 0) == 0) {
            is_direct = false;
            atomic_store(&output->is_direct, false);
        }
    }
    if (!is_direct)
        status = write_buffered(output, offset, bytes, size);
    return status ? fail_errno(err, "%s: cannot write at offset %" PRIu64, output->label, offset)
                  : 0;
}

/* Waits for the frames before this one. False if one of them will never come. */
static bool place_frame(struct output *output, uint64_t window, struct frame_size size,
                        uint64_t *offset)
{
    pthread_mutex_lock(&output->lock);
    while (output->placed != window && !output->is_broken)
        pthread_cond_wait(&output->turn, &output->lock);
    bool is_placed = !output->is_broken;
    if (is_placed) {
        *offset = output->end;
        output->frames[output->placed++] = size;
        output->end += size.compressed;
        pthread_cond_broadcast(&output->turn);
    }
    pthread_mutex_unlock(&output->lock);
    return is_placed;
}

int output_write(struct output *output, uint64_t window, uint8_t *bytes, size_t size,
                 struct compressor *compressor, struct error *err)
{
    if (!output->frames)
        return write_bytes(output, window * WINDOW_BYTES, bytes, size, err);
    struct frame_size frame = compressor_run(compressor, bytes, size);
    uint64_t offset;

    if (!place_frame(output, window, frame, &offset))
        return -1;
    return write_bytes(output, offset, compressor->frame, frame.compressed, err);
}

void output_break(struct output *output)
{
    pthread_mutex_lock(&output->lock);
    output->is_broken = true;
    pthread_cond_broadcast(&output->turn);
    pthread_mutex_unlock(&output->lock);
}

static int write_seek_table(struct output *output, struct error *err)
{
    uint8_t *table = seek_table_make(output->frames, output->placed);
    int status = write_bytes(output, output->end, table, seek_table_size(output->placed), err);

    free(table);
    return status;
}

int output_finish(struct output *output, struct error *err)
{
    bool may_be_padded = !output->frames && output->size;

    if (output->frames && write_seek_table(output, err))
        return -1;
    if ((may_be_padded && ftruncate(output->fd, (off_t)output->size)) || sync_and_evict(output->fd))
        return fail_errno(err, "%s: cannot sync", output->label);
    int status = close(output->fd);
    output->fd = -1;
    return status ? fail_errno(err, "%s: cannot close", output->label) : 0;
}
