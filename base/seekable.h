/* zstd's seekable format: independent frames, then a skippable frame that lists their sizes.
 * Stock `zstd -d` reads it as it does any other. */
#pragma once

#include "base/input.h"

#define PACKED_SUFFIX ".zst"

/* What a frame takes, and what it holds. As in the table. */
struct frame_size {
    uint32_t packed, plain;
};

/* `path`; or, if that is missing and its compressed form is there, the path of that. */
const char *plain_or_packed(const char *path, struct arena *arena);

/* If the name says that the file is compressed, it reads as its contents do. */
int input_open_shard(struct input_file *file, const char *path, struct error *err);

/* For input_read() and its kin. `stored` is the compressed file itself. */
int seekable_read(const struct seekable *seekable, uint64_t offset, void *out, size_t size,
                  struct error *err);
void seekable_advise(const struct seekable *seekable, uint64_t begin, uint64_t end, int advice);
const struct input_file *seekable_stored(const struct seekable *seekable);
void seekable_close(struct seekable *seekable);

/* What each thread holds once it reads the files opened so far: 0 if none is compressed. */
uint64_t seekable_thread_bytes(void);
uint64_t seekable_thread_bytes_for(uint64_t frame_bytes);

/* One thread's compressor. Starts zeroed. */
struct packer {
    struct ZSTD_CCtx_s *context;
    uint8_t *frame;
    size_t capacity;
};

/* The most memory that a packer holds. */
uint64_t packer_bytes(size_t plain);

/* Leaves the frame in packer->frame. */
struct frame_size packer_run(struct packer *packer, const void *bytes, size_t size);
void packer_release(struct packer *packer);

/* The caller frees the table. */
size_t seek_table_size(size_t frames);
uint8_t *seek_table_make(const struct frame_size *frames, size_t count);
