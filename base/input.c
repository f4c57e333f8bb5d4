#include "base/input.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zstd.h>

#include "base/file.h"
#include "base/seekable.h"
#include "base/table.h"
#include "base/text.h"

#define MAX_FRAME_BYTES (64 * MIB)
#define MAX_FRAMES (1u << 22)

/* In the footer of a seek table. */
enum { HAS_CHECKSUMS = 0x80, RESERVED_FLAGS = 0x7c };

/* A reader goes back and forth between codes, scales and zero points. */
enum { CACHED_FRAMES = 3 };

struct seekable {
    struct input_file stored;
    uint64_t id; /* an address could come again */
    size_t count;
    struct frame_start {
        uint64_t compressed, plain;
    } * starts; /* and the end */
};

static _Thread_local struct {
    ZSTD_DCtx *context;
    struct cached_frame {
        uint64_t file_id;
        size_t index;
        uint8_t *bytes;
    } frames[CACHED_FRAMES]; /* the latest first */
} cache;

static atomic_uint_fast64_t last_id, largest_frame;

static struct remote_file *(*find_remote)(const struct stat *status);

void input_set_remote_finder(struct remote_file *(*find)(const struct stat *status))
{
    find_remote = find;
}

static int refuse_broken_link(const char *path, struct error *err)
{
    char target[PATH_MAX] = "";

    if (readlink(path, target, sizeof target - 1) < 0)
        return fail_errno(err, "%s: cannot open", path);
    return refuse(err,
                  "%s: a link to a file that is missing, %s; restore or mount that file, or copy "
                  "the original folder with `cp -rL`, which follows links",
                  path, target);
}

static void close_plain(struct input_file *file)
{
    if (file->path && file->fd >= 0)
        close(file->fd);
    file->fd = -1;
}

void input_close(struct input_file *file)
{
    close_plain(file);
    if (file->seekable) {
        close_plain(&file->seekable->stored);
        free(file->seekable->starts);
        free(file->seekable);
        file->seekable = NULL;
    }
}

int input_open(struct input_file *file, const char *path, struct error *err)
{
    struct stat status;

    /* O_NONBLOCK, or a pipe would hang here before it could be refused. */
    *file =
        (struct input_file){ .path = path, .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) };
    if (file->fd < 0 && errno == ENOENT && path_exists(path))
        return refuse_broken_link(path, err);
    if (file->fd < 0 && (errno == ENOENT || errno == ENOTDIR))
        return refuse(err, "%s: no such file; check the path", path);
    if (file->fd < 0)
        return fail_errno(err, "%s: cannot open", path);
    if (fstat(file->fd, &status) || !S_ISREG(status.st_mode)) {
        input_close(file);
        return refuse(err, "%s: not a regular file; give a file, and not a folder or a pipe", path);
    }
    file->remote = find_remote && !status.st_size ? find_remote(&status) : NULL;
    file->size = file->remote ? file->remote->size : (uint64_t)status.st_size;
    file->modified = file->remote ? file->remote->modified : status.st_mtim;
    if (file->remote)
        close_plain(file);
    return 0;
}

int input_fault(const struct input_file *file, uint64_t offset, struct error *err)
{
    int cause = errno;
    struct stat status;

    if (fstat(file->fd, &status) == 0 && (uint64_t)status.st_size <= offset)
        return fail(err,
                    "%s: cannot read at offset %" PRIu64 ": the file was cut short while in use; "
                    "restore it, then run the same command again",
                    file->path, offset);
    errno = cause;
    return fail_errno(err, "%s: cannot read at offset %" PRIu64, file->path, offset);
}

static int read_plain(const struct input_file *file, uint64_t offset, void *out, size_t size,
                      struct error *err)
{
    if (file->remote)
        return file->remote->read(file->remote, offset, out, size, err);
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)out + done, size - done, (off_t)(offset + done));
        if (got == 0)
            errno = EIO;
        if (got > 0)
            done += got;
        else if (errno != EINTR)
            return input_fault(file, offset + done, err);
    }
    return 0;
}

static uint32_t u32_at(const uint8_t *bytes)
{
    uint32_t value;

    memcpy(&value, bytes, sizeof value);
    return value;
}

static int not_seekable(const struct input_file *stored, struct error *err)
{
    return refuse(err,
                  "%s: has no sound seek table, so it is cut short or was not written by "
                  "--compress; copy it again, or unpack it with `zstd -d`",
                  stored->path);
}

static int parse_entries(struct seekable *seekable, const uint8_t *entries, size_t entry_bytes,
                         uint64_t frames_end, struct error *err)
{
    struct frame_start *starts = seekable->starts = allocate(seekable->count + 1, sizeof *starts);

    for (size_t i = 0; i < seekable->count; i++, entries += entry_bytes) {
        struct frame_size size = { u32_at(entries), u32_at(entries + 4) };
        if (size.plain > MAX_FRAME_BYTES || size.compressed > ZSTD_compressBound(MAX_FRAME_BYTES))
            return refuse(err,
                          "%s: frame %zu is over the limit of %s; unpack the file with `zstd -d`",
                          seekable->stored.path, i + 1, size_text(MAX_FRAME_BYTES).text);
        starts[i + 1] = (struct frame_start){ starts[i].compressed + size.compressed,
                                              starts[i].plain + size.plain };
        if (MAX(size.plain, size.compressed) > largest_frame)
            largest_frame = MAX(size.plain, size.compressed);
    }
    return starts[seekable->count].compressed == frames_end ? 0
                                                            : not_seekable(&seekable->stored, err);
}

static int read_table(struct seekable *seekable, struct error *err)
{
    const struct input_file *stored = &seekable->stored;
    uint8_t footer[SEEK_FOOTER_BYTES] = { 0 };

    if (stored->size >= sizeof footer &&
        read_plain(stored, stored->size - sizeof footer, footer, sizeof footer, err))
        return -1;
    seekable->count = u32_at(footer);
    size_t entry_bytes = footer[4] & HAS_CHECKSUMS ? 12 : 8;
    uint64_t size = SEEK_HEADER_BYTES + seekable->count * entry_bytes + SEEK_FOOTER_BYTES;
    if (u32_at(footer + 5) != SEEKABLE_MAGIC || (footer[4] & RESERVED_FLAGS) ||
        seekable->count > MAX_FRAMES || size > stored->size)
        return not_seekable(stored, err);

    uint8_t *table = allocate(size, 1);
    int status = read_plain(stored, stored->size - size, table, size, err);
    if (!status &&
        (u32_at(table) != SKIPPABLE_MAGIC || u32_at(table + 4) != size - SEEK_HEADER_BYTES))
        status = not_seekable(stored, err);
    if (!status)
        status = parse_entries(seekable, table + SEEK_HEADER_BYTES, entry_bytes,
                               stored->size - size, err);
    free(table);
    return status;
}

const char *plain_or_compressed(const char *path, struct arena *arena)
{
    const char *compressed = arena_printf(arena, "%s" COMPRESSED_SUFFIX, path);
    return !path_exists(path) && path_exists(compressed) ? compressed : path;
}

int input_open_shard(struct input_file *file, const char *path, struct error *err)
{
    if (!ends_with(path, COMPRESSED_SUFFIX))
        return input_open(file, path, err);
    struct seekable *seekable = allocate(1, sizeof *seekable);

    *file = (struct input_file){ .path = path, .fd = -1, .seekable = seekable };
    if (input_open(&seekable->stored, path, err) || read_table(seekable, err)) {
        input_close(file);
        return -1;
    }
    seekable->id = ++last_id;
    file->size = seekable->starts[seekable->count].plain;
    file->modified = seekable->stored.modified;
    file->remote = seekable->stored.remote;
    return 0;
}

uint64_t seekable_thread_bytes_for(uint64_t frame_bytes)
{
    return frame_bytes ? (CACHED_FRAMES + 1) * frame_bytes + MIB : 0;
}

uint64_t seekable_thread_bytes(void)
{
    return seekable_thread_bytes_for(largest_frame);
}

static int decompress(const struct seekable *seekable, size_t index, struct cached_frame *frame,
                      struct error *err)
{
    const struct frame_start *start = &seekable->starts[index];
    size_t compressed = start[1].compressed - start->compressed,
           plain = start[1].plain - start->plain;
    uint8_t *bytes = must(malloc(compressed + 1));
    int status = read_plain(&seekable->stored, start->compressed, bytes, compressed, err);

    if (!cache.context)
        cache.context = must(ZSTD_createDCtx());
    frame->bytes = must(realloc(frame->bytes, plain));
    if (!status &&
        ZSTD_decompressDCtx(cache.context, frame->bytes, plain, bytes, compressed) != plain)
        status = refuse(err,
                        "%s: damaged; the frame at offset %" PRIu64
                        " does not unpack, so copy the file again",
                        seekable->stored.path, start->compressed);
    frame->file_id = status ? 0 : seekable->id;
    frame->index = index;
    free(bytes);
    return status;
}

static bool holds(const struct cached_frame *frame, const struct seekable *seekable, size_t index)
{
    return frame->file_id == seekable->id && frame->index == index;
}

/* NULL on failure. */
static const uint8_t *cached_frame(const struct seekable *seekable, size_t index, struct error *err)
{
    struct cached_frame *frames = cache.frames;
    size_t at = 0;

    while (at + 1 < CACHED_FRAMES && !holds(&frames[at], seekable, index))
        at++;
    struct cached_frame latest = frames[at];
    memmove(frames + 1, frames, at * sizeof latest);
    frames[0] = latest;
    if (!holds(&latest, seekable, index) && decompress(seekable, index, &frames[0], err))
        return NULL;
    return frames[0].bytes;
}

static int read_compressed(const struct seekable *seekable, uint64_t offset, void *out, size_t size,
                           struct error *err)
{
    if (offset + size > seekable->starts[seekable->count].plain)
        return not_seekable(&seekable->stored, err);
    for (size_t done = 0, n; done < size; done += n) {
        size_t index = last_at_most(seekable->starts, seekable->count, plain, offset + done);
        const struct frame_start *start = &seekable->starts[index];
        const uint8_t *bytes = cached_frame(seekable, index, err);
        if (!bytes)
            return -1;
        n = MIN(size - done, start[1].plain - (offset + done));
        memcpy((uint8_t *)out + done, bytes + (offset + done - start->plain), n);
    }
    return 0;
}

int input_read(const struct input_file *file, uint64_t offset, void *out, size_t size,
               struct error *err)
{
    if (file->seekable)
        return read_compressed(file->seekable, offset, out, size, err);
    return read_plain(file, offset, out, size, err);
}

void input_advise(const struct input_file *file, uint64_t begin, uint64_t end, int advice)
{
    const struct seekable *seekable = file->seekable;

    if (seekable && begin < end && seekable->count) {
        const struct frame_start *starts = seekable->starts;
        file = &seekable->stored;
        begin = starts[last_at_most(starts, seekable->count, plain, begin)].compressed;
        end = starts[last_at_most(starts, seekable->count, plain, end - 1) + 1].compressed;
    }
    /* Linux cuts each request to read ahead down to the device's usual size, often this. */
    uint64_t step = advice == POSIX_FADV_WILLNEED ? 128 * KIB : end - begin;
    for (uint64_t at = begin; at < end && !file->remote; at += step)
        posix_fadvise(file->fd, (off_t)at, (off_t)MIN(step, end - at), advice);
}

int input_check_unchanged(const struct input_file *file, struct error *err)
{
    struct stat now;

    if (file->remote)
        return 0;
    if (file->seekable)
        file = &file->seekable->stored;
    if (fstat(file->fd, &now))
        return fail_errno(err, "%s", file->path);
    if ((uint64_t)now.st_size < file->size)
        return input_fault(file, now.st_size, err);
    if ((uint64_t)now.st_size != file->size || now.st_mtim.tv_sec != file->modified.tv_sec ||
        now.st_mtim.tv_nsec != file->modified.tv_nsec)
        return fail(err, "%s: changed while in use; run the command again once it is complete",
                    file->path);
    return 0;
}

char *read_whole_file(const char *path, uint64_t limit, size_t *size, struct error *err)
{
    struct input_file file;
    char *bytes = NULL;

    if (input_open(&file, path, err))
        return NULL;
    if (file.size > limit) {
        error_add(err, BLAME_INPUT, "%s: %s is over the limit of %s for such a file", path,
                  size_text(file.size).text, size_text(limit).text);
    } else {
        *size = file.size;
        bytes = allocate(file.size + 1, 1);
        if (input_read(&file, 0, bytes, file.size, err)) {
            free(bytes);
            bytes = NULL;
        }
    }
    input_close(&file);
    return bytes;
}
