#include "formats/text_file.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

#include "base/input.h"
#include "base/text.h"
#include "formats/download.h"
#include "formats/foreign_text.h"

enum { CHUNK_BYTES = 64 * 1024 };

/* Moves what it can from source->packed to source->unpacked, and sets is_inside_frame. Yields NULL,
 * or what is wrong with the data. */
typedef const char *unpacker(struct text_source *source, size_t *unpacked_size);

struct text_source {
    struct input_file input;
    uint64_t offset;
    unpacker *unpack; /* NULL for a plain file */
    ZSTD_DCtx *zstd;
    z_stream gzip;
    struct span packed; /* read, and not yet unpacked */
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
    else if (has_suffix(name, ".gz"))
        name.size -= strlen(".gz");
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

static const char *unpack_zstd(struct text_source *source, size_t *unpacked_size)
{
    ZSTD_inBuffer in = { source->packed.bytes, source->packed.size, 0 };
    ZSTD_outBuffer out = { source->unpacked, sizeof source->unpacked, 0 };
    size_t result = ZSTD_decompressStream(source->zstd, &out, &in);

    source->packed = span_between(source->packed, in.pos, in.size);
    source->is_inside_frame = result != 0;
    *unpacked_size = out.pos;
    return ZSTD_isError(result) ? ZSTD_getErrorName(result) : NULL;
}

static const char *unpack_gzip(struct text_source *source, size_t *unpacked_size)
{
    z_stream *stream = &source->gzip;

    if (!source->is_inside_frame) /* a file may hold several members */
        inflateReset(stream);
    stream->next_in = (Bytef *)source->packed.bytes;
    stream->avail_in = source->packed.size;
    stream->next_out = (Bytef *)source->unpacked;
    stream->avail_out = sizeof source->unpacked;
    int result = inflate(stream, Z_NO_FLUSH);
    source->packed = (struct span){ (const char *)stream->next_in, stream->avail_in };
    source->is_inside_frame = result != Z_STREAM_END;
    *unpacked_size = sizeof source->unpacked - stream->avail_out;
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR)
        return NULL;
    return stream->msg ? stream->msg : zError(result);
}

static int unpack_chunk(struct text_file *file, struct span *chunk)
{
    struct text_source *source = file->source;
    size_t size = 0;

    while (!size) {
        if (!source->packed.size && read_chunk(file, &source->packed))
            return -1;
        bool is_at_end = !source->packed.size;
        if (is_at_end && !source->is_inside_frame)
            break;
        const char *problem = source->unpack(source, &size);
        if (problem)
            return refuse(file->err,
                          "%s: cannot decompress it (%s); compress the text again with zstd or "
                          "gzip, or give the text itself",
                          file->path, problem);
        if (source->is_inside_frame && is_at_end && !size)
            return refuse(file->err, "%s: the compressed data is cut short; copy the file again",
                          file->path);
    }
    *chunk = (struct span){ source->unpacked, size };
    return 0;
}

int text_file_peek(struct text_file *file)
{
    if (!file->ahead.size && file->source && !file->has_failed)
        file->has_failed = file->source->unpack ? unpack_chunk(file, &file->ahead)
                                                : read_chunk(file, &file->ahead);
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

int text_file_skip_blanks(struct text_file *file)
{
    int byte;

    while ((byte = text_file_peek(file)) > 0 && strchr(" \t\r\n", byte))
        text_file_take(file);
    return byte;
}

void text_file_open_memory(struct text_file *file, const char *name, struct span text,
                           struct error *err)
{
    *file = (struct text_file){ .path = name, .line = 1, .err = err, .ahead = text };
}

/* The first chunk is in file->ahead. Neither magic number is UTF-8, so no text starts with one. */
static void choose_unpacker(struct text_file *file)
{
    enum { GZIP_WINDOW_BITS = 16 + MAX_WBITS };
    struct text_source *source = file->source;

    if (span_starts_with(file->ahead, span_of("\x1f\x8b"))) {
        must(inflateInit2(&source->gzip, GZIP_WINDOW_BITS) == Z_OK ? source : NULL);
        source->unpack = unpack_gzip;
    } else if (span_starts_with(file->ahead, span_of("\x28\xb5\x2f\xfd")) ||
               has_suffix(span_of(file->path), ".zst")) {
        source->zstd = must(ZSTD_createDCtx());
        source->unpack = unpack_zstd;
    } else {
        return;
    }
    source->packed = file->ahead;
    file->ahead.size = 0;
}

int text_file_open(struct text_file *file, const char *path, struct error *err)
{
    text_file_open_memory(file, path, span_of(""), err);
    file->source = allocate(1, sizeof *file->source);
    if (input_open(&file->source->input, path, err) || read_chunk(file, &file->ahead))
        return -1;
    choose_unpacker(file);
    text_file_peek(file);
    if (check_not_foreign(path, file->ahead, err))
        return -1;
    if (span_starts_with(file->ahead, span_of(UTF8_BOM)))
        file->ahead = span_between(file->ahead, strlen(UTF8_BOM), file->ahead.size);
    return file->has_failed ? -1 : 0;
}

void text_file_close(struct text_file *file)
{
    if (file->source) {
        input_close(&file->source->input);
        ZSTD_freeDCtx(file->source->zstd);
        inflateEnd(&file->source->gzip);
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
