#include "formats/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "formats/download.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Tensors are little-endian, and are used as they lie in the file."
#endif

enum { LENGTH_BYTES = 8, MAX_ENTRY_BYTES = 64 * 1024, MAX_OWN_KEYS = 16, DATA_ALIGNMENT = 64 };

struct header_reader {
    const struct input_file *file;
    uint64_t data_start;
    struct arena *arena;
    stored_tensor_list *tensors;
    struct header_summary *summary;
};

/* Zeros aside, so that no product of some of the dimensions overflows either. */
static bool is_countable(const uint64_t *dims, int rank, unsigned bits)
{
    uint64_t product = bits;

    for (int i = 0; i < rank; i++)
        if (__builtin_mul_overflow(product, MAX(dims[i], 1), &product))
            return false;
    return product < (uint64_t)1 << 56;
}

/* Fills in `tensor`, or returns what is wrong with its entry. */
static const char *parse_entry(const struct header_reader *reader, json_object *entry,
                               struct stored_tensor *tensor)
{
    uint64_t dims[MAX_RANK], range[2];
    int rank = json_counts(json_member(entry, "shape"), dims, MAX_RANK);

    tensor->dtype = dtype_named(json_string(entry, "dtype"));
    if (!tensor->dtype)
        return "an unknown dtype";
    if (rank < 0 || !is_countable(dims, rank, dtype_bits(tensor->dtype)))
        return "a shape that is not up to 8 whole numbers of a possible size";
    if (json_counts(json_member(entry, "data_offsets"), range, 2) != 2 || range[1] < range[0])
        return "data_offsets that are not a range";
    tensor->shape = shape_make(reader->arena, rank, dims);
    tensor->offset = reader->data_start + range[0];
    tensor->size = range[1] - range[0];

    uint64_t bits = shape_elements(tensor->shape) * dtype_bits(tensor->dtype);
    if (bits % 8 || bits / 8 != tensor->size)
        return "data_offsets that disagree with its shape and dtype";
    return NULL;
}

static int read_metadata(struct json_cursor *cursor, const char *key, void *context)
{
    struct header_summary *summary = context;
    json_object *value;
    bool is_full =
        summary->metadata && json_object_object_length(summary->metadata) == MAX_OWN_KEYS;

    if (!starts_with(key, OWN_METADATA) || is_full || json_peek(cursor) != '"')
        return json_skip(cursor);
    if (json_take(cursor, MAX_ENTRY_BYTES, &value))
        return -1;
    if (!summary->metadata)
        summary->metadata = must(json_object_new_object());
    json_object_object_add(summary->metadata, key, value);
    return 0;
}

static int read_entry(struct json_cursor *cursor, const char *key, void *context)
{
    struct header_reader *reader = context;
    struct stored_tensor tensor = { .file = reader->file };
    json_object *entry;

    if (text_is(key, "__metadata__"))
        return json_peek(cursor) == '{' ? json_walk_object(cursor, read_metadata, reader->summary)
                                        : json_skip(cursor);
    if (reader->tensors->count == MAX_TENSORS)
        return refuse(cursor->err, "%s: takes the model over the limit of %d tensors", cursor->path,
                      MAX_TENSORS);
    if (json_take(cursor, MAX_ENTRY_BYTES, &entry))
        return -1;
    const char *problem = parse_entry(reader, entry, &tensor);
    if (problem && !tensor.dtype && json_string(entry, "dtype")) {
        error_add(cursor->err, BLAME_INPUT,
                  "%s: tensor %s has %s: %.200s; save it in BF16, FP16 or F32", cursor->path, key,
                  problem, json_compact(entry));
    } else if (problem) {
        error_add(cursor->err, BLAME_INPUT, "%s: tensor %s has %s: %.200s" DAMAGE_REMEDY,
                  cursor->path, key, problem, json_compact(entry));
    } else {
        tensor.name = arena_copy(reader->arena, key, strlen(key));
        array_push(reader->tensors, tensor);
    }
    json_object_put(entry);
    return problem ? -1 : 0;
}

static int read_entries(struct json_cursor *cursor, void *reader)
{
    return json_walk_object(cursor, read_entry, reader);
}

static int by_place(const void *left, const void *right)
{
    const struct stored_tensor *a = left, *b = right;

    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    return strcmp(a->name, b->name);
}

/* The tensors, in file order, must cover the data exactly. */
static int check_tiling(const struct header_reader *reader, size_t first, struct error *err)
{
    const struct input_file *file = reader->file;
    const char *cut = NULL;
    uint64_t end = reader->data_start;

    for (size_t i = first; i < reader->tensors->count; i++) {
        const struct stored_tensor *tensor = &reader->tensors->items[i];
        if (tensor->offset != end)
            return refuse(err, "%s: tensor %s %s the one before it" DAMAGE_REMEDY, file->path,
                          tensor->name, tensor->offset < end ? "overlaps" : "leaves a gap after");
        end += tensor->size;
        if (!cut && end > file->size)
            cut = tensor->name;
    }
    if (cut)
        return refuse(
            err, "%s: truncated, %" PRIu64 " bytes short (it ends inside %s); download it again",
            file->path, end - file->size, cut);
    if (end < file->size)
        return refuse(err, "%s: %" PRIu64 " extra bytes follow the last tensor" DAMAGE_REMEDY,
                      file->path, file->size - end);
    return 0;
}

static int read_length(const struct input_file *file, uint64_t *length, struct error *err)
{
    char start[DOWNLOAD_PROBE_BYTES] = { 0 };
    size_t size = MIN(sizeof start, file->size);

    if (input_read(file, 0, start, size, err) || check_download(file->path, start, size, err))
        return -1;
    memcpy(length, start, LENGTH_BYTES);
    if (size <= LENGTH_BYTES)
        return refuse(err, "%s: truncated, only %zu bytes long; download it again", file->path,
                      size);
    if (*length > SAFETENSORS_MAX_HEADER)
        return refuse(err,
                      "%s: not a safetensors file (header too large: %" PRIu64 " bytes); download "
                      "it again if it should be one. GGUF is not read; for pytorch_model.bin, give "
                      "its folder to see a command that converts it",
                      file->path, *length);
    if (LENGTH_BYTES + *length > file->size)
        return refuse(err,
                      "%s: truncated inside its header, at least %" PRIu64
                      " bytes short; download it again",
                      file->path, LENGTH_BYTES + *length - file->size);
    return 0;
}

int safetensors_read(const struct input_file *file, struct arena *arena,
                     stored_tensor_list *tensors, struct header_summary *summary, struct error *err)
{
    size_t first = tensors->count;
    uint64_t length;

    if (read_length(file, &length, err))
        return -1;
    struct header_reader reader = { file, LENGTH_BYTES + length, arena, tensors, summary };
    char *text = allocate(length + 1, 1);
    bool failed = input_read(file, LENGTH_BYTES, text, length, err) ||
                  json_visit_text(file->path, text, length, read_entries, &reader, err);
    summary->size = length;
    summary->hash = XXH3_64bits(text, length);
    free(text);
    if (failed)
        return -1;
    if (tensors->count > first)
        qsort(tensors->items + first, tensors->count - first, sizeof *tensors->items, by_place);
    return check_tiling(&reader, first, err);
}

void header_begin(struct header_writer *writer, json_object *metadata)
{
    FILE *out = text_stream_open(&writer->stream);

    writer->data_size = 0;
    /* Blanks keep the place of the length. Older transformers demands the format. */
    fprintf(out, "%*s{\"__metadata__\":{\"format\":\"pt\"", LENGTH_BYTES, "");
    for (struct lh_entry *at = json_members(metadata); at; at = at->next)
        fprintf(out, ",\"%s\":%s", (const char *)lh_entry_k(at), json_compact(lh_entry_v(at)));
    fputc('}', out);
}

void header_add(struct header_writer *writer, const char *name, enum dtype dtype,
                struct shape shape)
{
    FILE *out = writer->stream.file;
    uint64_t begin = writer->data_size;

    writer->data_size += shape_elements(shape) * dtype_bytes(dtype);
    fputc(',', out);
    json_write_string(out, name);
    fprintf(out, ":{\"dtype\":\"%s\",\"shape\":[", dtype_name(dtype));
    for (int i = 0; i < shape.rank; i++)
        fprintf(out, "%s%" PRIu64, i ? "," : "", shape.dims[i]);
    fprintf(out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", begin, writer->data_size);
}

const void *header_finish(struct header_writer *writer, struct arena *arena, uint64_t *size)
{
    FILE *out = writer->stream.file;

    fputc('}', out);
    fprintf(out, "%*s", (int)(-ftell(out) & (DATA_ALIGNMENT - 1)), "");
    char *bytes = text_stream_close(&writer->stream, arena);
    *size = writer->stream.size;
    uint64_t length = *size - LENGTH_BYTES;
    return memcpy(bytes, &length, LENGTH_BYTES);
}

uint64_t header_entry_bound(const char *name, struct shape shape)
{
    enum { FRAME = 96, DIMENSION = 17, ESCAPE = 6 };
    uint64_t size = FRAME + (uint64_t)shape.rank * DIMENSION;

    for (const char *c = name; *c; c++)
        size += (unsigned char)*c < ' ' || *c == '"' || *c == '\\' ? ESCAPE : 1;
    return size;
}
