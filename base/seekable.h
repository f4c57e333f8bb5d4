/* zstd's seekable format: independent frames, then a skippable frame that lists their sizes.
 * Stock `zstd -d` reads it as it does any other. This writes it, and input.c reads it. */
#pragma once

#include "base/memory.h"

/* The table: u32 magic, u32 size; the entries; u32 count, a byte of flags, u32 magic. */
#define SKIPPABLE_MAGIC 0x184D2A5Eu
#define SEEKABLE_MAGIC 0x8F92EAB1u
enum { SEEK_HEADER_BYTES = 8, SEEK_FOOTER_BYTES = 9 };

/* What a frame takes, and what it holds. As in the table. */
struct frame_size {
    uint32_t compressed, plain;
};

/* One thread's compressor. Starts zeroed. */
struct compressor {
    struct ZSTD_CCtx_s *context;
    uint8_t *frame;
    size_t capacity;
};

/* The most memory that a compressor holds. */
uint64_t compressor_bytes(size_t plain);

/* Leaves the frame in compressor->frame. */
struct frame_size compressor_run(struct compressor *compressor, const void *bytes, size_t size);
void compressor_release(struct compressor *compressor);

/* The caller frees the table. */
size_t seek_table_size(size_t frames);
uint8_t *seek_table_make(const struct frame_size *frames, size_t count);
