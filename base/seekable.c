#include "base/seekable.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

/* Weights have no repeats to find. All the gain is in the entropy coding, which level 1 has. */
enum { LEVEL = 1 };

uint64_t compressor_bytes(size_t plain)
{
    enum { TABLE_BYTES = 2 * MIB }; /* zstd's tables at our level take under half of that */
    return ZSTD_compressBound(plain) + TABLE_BYTES;
}

struct frame_size compressor_run(struct compressor *compressor, const void *bytes, size_t size)
{
    if (!compressor->context) {
        compressor->context = must(ZSTD_createCCtx());
        ZSTD_CCtx_setParameter(compressor->context, ZSTD_c_compressionLevel, LEVEL);
        ZSTD_CCtx_setParameter(compressor->context, ZSTD_c_checksumFlag, 1);
    }
    if (compressor->capacity < ZSTD_compressBound(size)) {
        compressor->capacity = ZSTD_compressBound(size);
        compressor->frame = must(realloc(compressor->frame, compressor->capacity));
    }
    size_t compressed =
        ZSTD_compress2(compressor->context, compressor->frame, compressor->capacity, bytes, size);
    if (ZSTD_isError(compressed)) /* with that much room, only memory can be short */
        must(NULL);
    return (struct frame_size){ (uint32_t)compressed, (uint32_t)size };
}

void compressor_release(struct compressor *compressor)
{
    ZSTD_freeCCtx(compressor->context);
    free(compressor->frame);
}

size_t seek_table_size(size_t frames)
{
    return SEEK_HEADER_BYTES + frames * sizeof(struct frame_size) + SEEK_FOOTER_BYTES;
}

uint8_t *seek_table_make(const struct frame_size *frames, size_t count)
{
    size_t size = seek_table_size(count);
    uint8_t *table = allocate(size, 1), *footer = table + size - SEEK_FOOTER_BYTES;

    memcpy(table, (uint32_t[]){ SKIPPABLE_MAGIC, size - SEEK_HEADER_BYTES }, SEEK_HEADER_BYTES);
    memcpy(table + SEEK_HEADER_BYTES, frames, count * sizeof *frames);
    memcpy(footer, &(uint32_t){ count }, sizeof(uint32_t));
    memcpy(footer + 5, &(uint32_t){ SEEKABLE_MAGIC }, sizeof(uint32_t));
    return table;
}
