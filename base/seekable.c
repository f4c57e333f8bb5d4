#include "base/seekable.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "base/file.h"
#include "base/text.h"

#define SKIPPABLE_MAGIC 0x184D2A5Eu
#define SEEKABLE_MAGIC 0x8F92EAB1u
#define MAX_FRAME_BYTES (64 * MIB)
#define MAX_FRAMES (1u << 22)

/* The table: u32 magic, u32 size; the entries; u32 count, a byte of flags, u32 magic. */
enum { HEADER_BYTES = 8, FOOTER_BYTES = 9, HAS_CHECKSUMS = 0x80, RESERVED_FLAGS = 0x7c };

/* Weights have no repeats to find. All the gain is in the entropy coding, which level 1 has. */
enum { LEVEL = 1 };

/* A reader goes back and forth between codes, scales and zero points. */
enum { CACHED_FRAMES = 3 };

struct seekable {
    struct input_file stored;
    uint64_t id; /* an address could come again */
    size_t count;
    struct frame_start {
        uint64_t packed, plain;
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
        if (size.plain > MAX_FRAME_BYTES || size.packed > ZSTD_compressBound(MAX_FRAME_BYTES))
            return refuse(err,
                          "%s: frame %zu is over the limit of %s; unpack the file with `zstd -d`",
                          seekable->stored.path, i + 1, size_text(MAX_FRAME_BYTES).text);
        starts[i + 1] =
            (struct frame_start){ starts[i].packed + size.packed, starts[i].plain + size.plain };
        if (MAX(size.plain, size.packed) > largest_frame)
            largest_frame = MAX(size.plain, size.packed);
    }
    return starts[seekable->count].packed == frames_end ? 0 : not_seekable(&seekable->stored, err);
}

static int read_table(struct seekable *seekable, struct error *err)
{
    const struct input_file *stored = &seekable->stored;
    uint8_t footer[FOOTER_BYTES] = { 0 };

    if (stored->size >= sizeof footer &&
        input_read(stored, stored->size - sizeof footer, footer, sizeof footer, err))
        return -1;
    seekable->count = u32_at(footer);
    size_t entry_bytes = footer[4] & HAS_CHECKSUMS ? 12 : 8;
    uint64_t size = HEADER_BYTES + seekable->count * entry_bytes + FOOTER_BYTES;
    if (u32_at(footer + 5) != SEEKABLE_MAGIC || (footer[4] & RESERVED_FLAGS) ||
        seekable->count > MAX_FRAMES || size > stored->size)
        return not_seekable(stored, err);

    uint8_t *table = allocate(size, 1);
    int status = input_read(stored, stored->size - size, table, size, err);
    if (!status)
        status = u32_at(table) == SKIPPABLE_MAGIC && u32_at(table + 4) == size - HEADER_BYTES
                     ? parse_entries(seekable, table + HEADER_BYTES, entry_bytes,
                                     stored->size - size, err)
                     : not_seekable(stored, err);
    free(table);
    return status;
}

static int seekable_open(struct input_file *file, const char *path, struct error *err)
{
    struct seekable *seekable = allocate(1, sizeof *seekable);

    *file = (struct input_file){ .path = path, .fd = -1 };
    if (input_open(&seekable->stored, path, err) || read_table(seekable, err)) {
        seekable_close(seekable);
        return -1;
    }
    seekable->id = ++last_id;
    file->size = seekable->starts[seekable->count].plain;
    file->modified = seekable->stored.modified;
    file->seekable = seekable;
    return 0;
}

const char *plain_or_packed(const char *path, struct arena *arena)
{
    const char *packed = arena_printf(arena, "%s" PACKED_SUFFIX, path);
    return !path_exists(path) && path_exists(packed) ? packed : path;
}

int input_open_shard(struct input_file *file, const char *path, struct error *err)
{
    return (ends_with(path, PACKED_SUFFIX) ? seekable_open : input_open)(file, path, err);
}

void seekable_close(struct seekable *seekable)
{
    if (!seekable)
        return;
    input_close(&seekable->stored);
    free(seekable->starts);
    free(seekable);
}

const struct input_file *seekable_stored(const struct seekable *seekable)
{
    return &seekable->stored;
}

uint64_t seekable_thread_bytes_for(uint64_t frame_bytes)
{
    return frame_bytes ? (CACHED_FRAMES + 1) * frame_bytes + MIB : 0;
}

uint64_t seekable_thread_bytes(void)
{
    return seekable_thread_bytes_for(largest_frame);
}

static size_t frame_at(const struct seekable *seekable, uint64_t offset)
{
    size_t low = 0, high = seekable->count;

    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(seekable->starts[middle].plain <= offset ? &low : &high) = middle;
    }
    return low;
}

static int unpack(const struct seekable *seekable, struct cached_frame *frame, struct error *err)
{
    const struct frame_start *start = &seekable->starts[frame->index];
    size_t packed = start[1].packed - start->packed, plain = start[1].plain - start->plain;
    uint8_t *bytes = must(malloc(packed + 1));
    int status = input_read(&seekable->stored, start->packed, bytes, packed, err);

    if (!cache.context)
        cache.context = must(ZSTD_createDCtx());
    frame->bytes = must(realloc(frame->bytes, plain));
    if (!status && ZSTD_decompressDCtx(cache.context, frame->bytes, plain, bytes, packed) != plain)
        status = refuse(err,
                        "%s: damaged; the frame at offset %" PRIu64
                        " does not unpack, so copy the file again",
                        seekable->stored.path, start->packed);
    frame->file_id = status ? 0 : seekable->id;
    free(bytes);
    return status;
}

/* NULL on failure. */
static const uint8_t *cached_frame(const struct seekable *seekable, size_t index, struct error *err)
{
    struct cached_frame *frames = cache.frames;
    size_t at = 0;

    while (at + 1 < CACHED_FRAMES &&
           (frames[at].file_id != seekable->id || frames[at].index != index))
        at++;
    struct cached_frame frame = frames[at];
    memmove(frames + 1, frames, at * sizeof frame);
    frames[0] = (struct cached_frame){ frame.file_id, index, frame.bytes };
    if ((frame.file_id != seekable->id || frame.index != index) && unpack(seekable, frames, err))
        return NULL;
    return frames[0].bytes;
}

int seekable_read(const struct seekable *seekable, uint64_t offset, void *out, size_t size,
                  struct error *err)
{
    if (offset + size > seekable->starts[seekable->count].plain)
        return not_seekable(&seekable->stored, err);
    for (size_t done = 0, n; done < size; done += n) {
        size_t index = frame_at(seekable, offset + done);
        const struct frame_start *start = &seekable->starts[index];
        const uint8_t *bytes = cached_frame(seekable, index, err);
        if (!bytes)
            return -1;
        n = MIN(size - done, start[1].plain - (offset + done));
        memcpy((uint8_t *)out + done, bytes + (offset + done - start->plain), n);
    }
    return 0;
}

void seekable_advise(const struct seekable *seekable, uint64_t begin, uint64_t end, int advice)
{
    if (begin < end && seekable->count)
        input_advise(&seekable->stored, seekable->starts[frame_at(seekable, begin)].packed,
                     seekable->starts[frame_at(seekable, end - 1) + 1].packed, advice);
}

uint64_t packer_bytes(size_t plain)
{
    return ZSTD_compressBound(plain) +
           2 * MIB; /* zstd's tables at our level take under half of that */
}

struct frame_size packer_run(struct packer *packer, const void *bytes, size_t size)
{
    if (!packer->context) {
        packer->context = must(ZSTD_createCCtx());
        ZSTD_CCtx_setParameter(packer->context, ZSTD_c_compressionLevel, LEVEL);
        ZSTD_CCtx_setParameter(packer->context, ZSTD_c_checksumFlag, 1);
    }
    if (packer->capacity < ZSTD_compressBound(size)) {
        packer->capacity = ZSTD_compressBound(size);
        packer->frame = must(realloc(packer->frame, packer->capacity));
    }
    size_t packed = ZSTD_compress2(packer->context, packer->frame, packer->capacity, bytes, size);
    if (ZSTD_isError(packed)) /* with that much room, only memory can be short */
        must(NULL);
    return (struct frame_size){ (uint32_t)packed, (uint32_t)size };
}

void packer_release(struct packer *packer)
{
    ZSTD_freeCCtx(packer->context);
    free(packer->frame);
}

size_t seek_table_size(size_t frames)
{
    return HEADER_BYTES + frames * sizeof(struct frame_size) + FOOTER_BYTES;
}

uint8_t *seek_table_make(const struct frame_size *frames, size_t count)
{
    size_t size = seek_table_size(count);
    uint8_t *table = allocate(size, 1), *footer = table + size - FOOTER_BYTES;

    memcpy(table, (uint32_t[]){ SKIPPABLE_MAGIC, size - HEADER_BYTES }, HEADER_BYTES);
    memcpy(table + HEADER_BYTES, frames, count * sizeof *frames);
    memcpy(footer, &(uint32_t){ count }, sizeof(uint32_t));
    memcpy(footer + 5, &(uint32_t){ SEEKABLE_MAGIC }, sizeof(uint32_t));
    return table;
}
