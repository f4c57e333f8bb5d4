#include "formats/text_file.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "base/input.h"
#include "base/text.h"
#include "formats/download.h"

enum { CHUNK_BYTES = 64 * 1024 };

struct text_source {
    struct input_file input;
    uint64_t offset;
    ZSTD_DCtx *zstd; /* NULL for a plain file */
    ZSTD_inBuffer packed;
    bool is_inside_frame;
    char stored[CHUNK_BYTES], unpacked[CHUNK_BYTES];
};

static bool has_suffix(struct span name, const char *suffix)
{
    size_t size = strlen(suffix);
    return name.size >= size && strncasecmp(name.bytes + name.size - size, suffix, size) == 0;
}

bool text_file_is(const struct text_file *file, const char *suffix)
{
    struct span name = span_of(file->path);

    if (has_suffix(name, ".zst"))
        name.size -= strlen(".zst");
    return has_suffix(name, suffix);
}

static int read_chunk(struct text_file *file, struct span *chunk)
{
    struct text_source *source = file->source;
    size_t size = MIN(source->input.size - source->offset, sizeof source->stored);

    if (input_read(&source->input, source->offset, source->stored, size, file->err) ||
        (size && !source->offset && check_download(file->path, source->stored, size, file->err)))
        return -1;
    source->offset += size;
    *chunk = (struct span){ source->stored, size };
    return 0;
}

static int unpack_chunk(struct text_file *file, struct span *chunk)
{
    struct text_source *source = file->source;
    ZSTD_outBuffer out = { source->unpacked, sizeof source->unpacked, 0 };

    while (!out.pos) {
        if (source->packed.pos == source->packed.size) {
            struct span stored;
            if (read_chunk(file, &stored))
                return -1;
            source->packed = (ZSTD_inBuffer){ stored.bytes, stored.size, 0 };
        }
        if (!source->packed.size && !source->is_inside_frame)
            break;
        size_t result = ZSTD_decompressStream(source->zstd, &out, &source->packed);
        if (ZSTD_isError(result))
            return refuse(file->err,
                          "%s: cannot decompress it (%s); compress the text again with zstd, or "
                          "give the text itself",
                          file->path, ZSTD_getErrorName(result));
        source->is_inside_frame = result != 0;
        if (source->is_inside_frame && !source->packed.size && !out.pos)
            return refuse(file->err, "%s: the compressed data is cut short; copy the file again",
                          file->path);
    }
    *chunk = (struct span){ source->unpacked, out.pos };
    return 0;
}

int text_file_peek(struct text_file *file)
{
    if (!file->ahead.size && file->source && !file->has_failed)
        file->has_failed =
            file->source->zstd ? unpack_chunk(file, &file->ahead) : read_chunk(file, &file->ahead);
    return file->ahead.size ? (uint8_t)file->ahead.bytes[0] : EOF;
}

static int advance(struct text_file *file)
{
    int byte = text_file_peek(file);

    if (byte != EOF)
        file->ahead = span_between(file->ahead, 1, file->ahead.size);
    file->line += byte == '\n';
    return byte;
}

int text_file_take(struct text_file *file)
{
    int byte = advance(file);
    return byte == '\r' && text_file_peek(file) == '\n' ? advance(file) : byte;
}

void text_file_open_memory(struct text_file *file, const char *name, struct span text,
                           struct error *err)
{
    *file = (struct text_file){ .path = name, .line = 1, .err = err, .ahead = text };
}

int text_file_open(struct text_file *file, const char *path, struct error *err)
{
    text_file_open_memory(file, path, span_of(""), err);
    file->source = allocate(1, sizeof *file->source);
    if (input_open(&file->source->input, path, err))
        return -1;
    if (matches_any(path, LIST("*.gz", "*.bz2", "*.xz", "*.zip", "*.parquet", "*.arrow")))
        return refuse(err, "%s: this kind of file is not read; unpack it, or export it as JSONL",
                      path);
    if (has_suffix(span_of(path), ".zst"))
        file->source->zstd = must(ZSTD_createDCtx());
    text_file_peek(file);
    if (span_starts_with(file->ahead, span_of(UTF8_BOM)))
        file->ahead = span_between(file->ahead, strlen(UTF8_BOM), file->ahead.size);
    return file->has_failed ? -1 : 0;
}

void text_file_close(struct text_file *file)
{
    if (file->source) {
        input_close(&file->source->input);
        ZSTD_freeDCtx(file->source->zstd);
    }
    free(file->source);
    file->source = NULL;
}

int text_file_check(const struct text_file *file, struct span text, size_t line)
{
    /* NUL is well formed, but marks UTF-16 or a binary file. */
    size_t valid = strnlen(text.bytes, utf8_valid_size(text.bytes, text.size));

    if (file->has_failed)
        return -1;
    if (valid == text.size)
        return 0;
    for (size_t i = 0; i < valid; i++)
        line += text.bytes[i] == '\n';
    return refuse(file->err,
                  "%s: line %zu is not UTF-8 text (byte 0x%02x); save it as UTF-8 text or JSONL, "
                  "as with iconv -f GB18030 -t UTF-8 (or -f UTF-16)",
                  file->path, line, (uint8_t)text.bytes[valid]);
}
