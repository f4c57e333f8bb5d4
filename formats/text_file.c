#include "formats/text_file.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

#include "base/input.h"
#include "base/text.h"
#include "formats/download.h"

/* The tables and archives that text comes in, and that we do not read. */
static const struct foreign_kind {
    size_t offset;
    const char *magic, *name;
    const char *batches; /* of a table: the Python that yields them */
} kinds[] = {
    { 0, "PAR1\x15", "a Parquet table", "parquet.ParquetFile(sys.argv[1]).iter_batches()" },
    { 0, "\xff\xff\xff\xff", "an Arrow table", "ipc.open_stream(sys.argv[1])" },
    { 0, "ARROW1", "an Arrow table", "ipc.open_file(sys.argv[1]).read_all().to_batches()" },
    { 0, "PK\3\4", "a zip archive", NULL },
    { 0, "\3757zXZ", "an xz archive", NULL },
    { 4, "1AY&SY", "a bzip2 archive", NULL },
};

static int refuse_table(const char *path, const struct foreign_kind *kind, struct error *err)
{
    struct arena arena = { 0 };
    const char *output = arena_printf(&arena, "%s.jsonl", last_part(path, '/'));

    error_add(err, BLAME_INPUT,
              "%s: %s is not read. This command, which needs pyarrow (pip install pyarrow), "
              "converts it; then give %s instead:\n"
              "  python3 -c 'import json, sys; from pyarrow import ipc, parquet; "
              "sys.stdout.writelines(json.dumps(row, default=str) + \"\\n\" for batch in %s "
              "for row in batch.to_pylist())' %s >%s",
              path, kind->name, output, kind->batches, shell_quoted(path, &arena),
              shell_quoted(output, &arena));
    arena_free(&arena);
    return -1;
}

static bool has_magic(struct span start, size_t offset, const char *magic)
{
    return offset < start.size &&
           span_starts_with(span_between(start, offset, start.size), span_of(magic));
}

static int refuse_archive(const char *path, const char *name, struct error *err)
{
    return refuse(err, "%s: %s is not read; unpack it, and give the text file inside", path, name);
}

/* Refuses such a file, with the way to convert it. `start` is its first bytes. */
static int check_not_foreign(const char *path, struct span start, struct error *err)
{
    for (const struct foreign_kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++)
        if (has_magic(start, kind->offset, kind->magic))
            return kind->batches ? refuse_table(path, kind, err)
                                 : refuse_archive(path, kind->name, err);
    /* Prose too may have "ustar" there, but not a NUL before it. */
    if (has_magic(start, 257, "ustar") && !start.bytes[256])
        return refuse_archive(path, "a tar archive", err);
    return 0;
}

enum { CHUNK_BYTES = 64 * 1024 };

/* Moves what it can from source->compressed to source->plain, and sets is_inside_frame. Yields
 * NULL, or what is wrong with the data. */
typedef const char *decompressor(struct text_source *source, size_t *plain_size);

struct text_source {
    struct input_file input;
    uint64_t offset;
    decompressor *decompress; /* NULL for a plain file */
    ZSTD_DCtx *zstd;
    z_stream gzip;
    struct span compressed; /* read, and not yet decompressed */
    bool is_inside_frame;
    char stored[CHUNK_BYTES], plain[CHUNK_BYTES];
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

static const char *decompress_zstd(struct text_source *source, size_t *plain_size)
{
    ZSTD_inBuffer in = { source->compressed.bytes, source->compressed.size, 0 };
    ZSTD_outBuffer out = { source->plain, sizeof source->plain, 0 };
    size_t result = ZSTD_decompressStream(source->zstd, &out, &in);

    source->compressed = span_between(source->compressed, in.pos, in.size);
    source->is_inside_frame = result != 0;
    *plain_size = out.pos;
    return ZSTD_isError(result) ? ZSTD_getErrorName(result) : NULL;
}

static const char *decompress_gzip(struct text_source *source, size_t *plain_size)
{
    z_stream *stream = &source->gzip;

    if (!source->is_inside_frame) /* a file may hold several members */
        inflateReset(stream);
    stream->next_in = (Bytef *)source->compressed.bytes;
    stream->avail_in = source->compressed.size;
    stream->next_out = (Bytef *)source->plain;
    stream->avail_out = sizeof source->plain;
    int result = inflate(stream, Z_NO_FLUSH);
    source->compressed = (struct span){ (const char *)stream->next_in, stream->avail_in };
    source->is_inside_frame = result != Z_STREAM_END;
    *plain_size = sizeof source->plain - stream->avail_out;
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR)
        return NULL;
    return stream->msg ? stream->msg : zError(result);
}

static int decompress_chunk(struct text_file *file, struct span *chunk)
{
    struct text_source *source = file->source;
    size_t size = 0;

    while (!size) {
        if (!source->compressed.size && read_chunk(file, &source->compressed))
            return -1;
        bool is_at_end = !source->compressed.size;
        if (is_at_end && !source->is_inside_frame)
            break;
        const char *problem = source->decompress(source, &size);
        if (problem)
            return refuse(file->err,
                          "%s: cannot decompress it (%s); compress the text again with zstd or "
                          "gzip, or give the text itself",
                          file->path, problem);
        if (source->is_inside_frame && is_at_end && !size)
            return refuse(file->err, "%s: the compressed data is cut short; copy the file again",
                          file->path);
    }
    *chunk = (struct span){ source->plain, size };
    return 0;
}

int text_file_peek(struct text_file *file)
{
    if (!file->ahead.size && file->source && !file->has_failed)
        file->has_failed = file->source->decompress ? decompress_chunk(file, &file->ahead)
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
static void choose_decompressor(struct text_file *file)
{
    enum { GZIP_WINDOW_BITS = 16 + MAX_WBITS };
    struct text_source *source = file->source;

    if (span_starts_with(file->ahead, span_of("\x1f\x8b"))) {
        must(inflateInit2(&source->gzip, GZIP_WINDOW_BITS) == Z_OK ? source : NULL);
        source->decompress = decompress_gzip;
    } else if (span_starts_with(file->ahead, span_of("\x28\xb5\x2f\xfd")) ||
               has_suffix(span_of(file->path), ".zst")) {
        source->zstd = must(ZSTD_createDCtx());
        source->decompress = decompress_zstd;
    } else {
        return;
    }
    source->compressed = file->ahead;
    file->ahead.size = 0;
}

int text_file_open(struct text_file *file, const char *path, struct error *err)
{
    text_file_open_memory(file, path, span_of(""), err);
    file->source = allocate(1, sizeof *file->source);
    if (input_open(&file->source->input, path, err) || read_chunk(file, &file->ahead))
        return -1;
    choose_decompressor(file);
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
