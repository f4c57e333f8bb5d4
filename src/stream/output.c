#include "src/stream/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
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

int output_create(struct output *output, const char *path, const char *label, uint64_t size,
                  struct error *err)
{
    output->path = path;
    output->label = label;
    output->size = size;
    output->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (output->fd < 0)
        return fail_errno(err, "%s: cannot create", label);
    atomic_init(&output->is_direct, !is_small(size) && fcntl(output->fd, F_SETFL, O_DIRECT) == 0);

    if (!is_small(size) && reserve(output->fd, output_padded_size(size))) {
        error_add_errno(err, "%s: cannot reserve %" PRIu64 " bytes", label, size);
        output_discard(output);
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

int output_write(struct output *output, uint64_t offset, uint8_t *bytes, size_t size,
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

int output_finish(struct output *output, struct error *err)
{
    if ((output->size && ftruncate(output->fd, (off_t)output->size)) ||
        sync_and_evict(output->fd)) {
        error_add_errno(err, "%s: cannot sync", output->label);
        output_discard(output);
        return -1;
    }
    if (close(output->fd)) {
        error_add_errno(err, "%s: cannot close", output->label);
        unlink(output->path);
        return -1;
    }
    return 0;
}

void output_discard(struct output *output)
{
    close(output->fd);
    unlink(output->path);
}
