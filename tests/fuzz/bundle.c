#include "tests/fuzz/bundle.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "formats/safetensors.h"

#define MARK "\n==> "

enum { MOST_ELEMENTS = 1 << 16 };

static const char *const folders[] = { "src", "src/.requant", "out", "out/.requant" };

static void write_bytes(FILE *out, struct span bytes)
{
    fwrite(bytes.bytes, 1, bytes.size, out);
}

static void write_header(FILE *out, struct span bytes)
{
    const char *end = memchr(bytes.bytes, '\n', bytes.size);
    uint64_t length = end ? (size_t)(end + 1 - bytes.bytes) : bytes.size;

    fwrite(&length, sizeof length, 1, out);
    write_bytes(out, bytes);
}

static void add_tensor(struct header_writer *header, FILE *data, char *line)
{
    const char *name = strsep(&line, " ");
    enum dtype dtype = dtype_named(strsep(&line, " "));
    char *sizes = strsep(&line, " ");
    uint64_t dims[MAX_RANK], elements = 1;
    int rank = 0;

    while (sizes && *sizes && rank < MAX_RANK) {
        dims[rank] = strtoul(strsep(&sizes, ","), NULL, 10) % MOST_ELEMENTS;
        elements = MIN(elements * dims[rank], MOST_ELEMENTS);
        rank++;
    }
    if (!dtype || elements == MOST_ELEMENTS)
        return;
    header_add(header, name, dtype, (struct shape){ rank, dims });
    size_t period = line ? strlen(line) : 0;
    for (size_t i = 0; i < elements * dtype_bytes(dtype); i++)
        fputc_unlocked(period ? line[i % period] : 0, data);
}

static void write_tensors(FILE *out, struct span bytes)
{
    struct arena arena = { 0 };
    struct error ignored = { 0 };
    char *lines = arena_copy(&arena, bytes.bytes, bytes.size);
    json_object *metadata = *lines == '{' ? json_parse("", strsep(&lines, "\n"), &ignored) : NULL;
    struct header_writer header;
    struct text_stream data;
    uint64_t size;

    header_begin(&header, metadata);
    text_stream_open(&data);
    while (lines)
        add_tensor(&header, data.file, strsep(&lines, "\n"));
    const char *start = header_finish(&header, &arena, &size);
    const char *rest = text_stream_close(&data, &arena);
    write_bytes(out, (struct span){ start, size });
    write_bytes(out, (struct span){ rest, data.size });
    json_object_put(metadata);
    arena_free(&arena);
}

/* An input never spells a path, so no mutation can lead out of the scratch folder. */
static struct member {
    const char *name, *path;
    void (*write)(FILE *out, struct span bytes);
    bool is_written;
} members[] = {
    { "model.safetensors", "src/model.safetensors", .write = write_bytes },
    { "model.safetensors.zst", "src/model.safetensors.zst", .write = write_bytes },
    { "model.header", "src/model.safetensors", .write = write_header },
    { "model.tensors", "src/model.safetensors", .write = write_tensors },
    { "1.tensors", "src/model-1-of-2.safetensors", .write = write_tensors },
    { "2.tensors", "src/model-2-of-2.safetensors", .write = write_tensors },
    { "index.json", "src/model.safetensors.index.json", .write = write_bytes },
    { "config.json", "src/config.json", .write = write_bytes },
    { "modelopt.json", "src/hf_quant_config.json", .write = write_bytes },
    { "description.json", "src/quant_model_description.json", .write = write_bytes },
    { "legacy.json", "src/quant_model_description_w8a8.json", .write = write_bytes },
    { "legacy.tensors", "src/quant_model_weight_w8a8.safetensors", .write = write_tensors },
    { "tokenizer.json", "src/tokenizer.json", .write = write_bytes },
    { "tokenizer_config.json", "src/tokenizer_config.json", .write = write_bytes },
    { "tiktoken.model", "src/tiktoken.model", .write = write_bytes },
    { "tokenization_kimi.py", "src/tokenization_kimi.py", .write = write_bytes },
    { "manifest.json", "src/requant-manifest.json", .write = write_bytes },
    { "shares.json", "src/.requant/shares.json", .write = write_bytes },
    { "run.json", "out/.requant/run.json", .write = write_bytes },
    { "statistics.tensors", "statistics", .write = write_tensors },
    { "text.txt", "text.txt", .write = write_bytes },
    { "text.json", "text.json", .write = write_bytes },
    { "text.jsonl", "text.jsonl", .write = write_bytes },
    { "text.jsonl.zst", "text.jsonl.zst", .write = write_bytes },
};

/* `section` is a name, a line end and the contents. */
static void unpack_member(struct span section)
{
    for (struct member *member = members; member < members + COUNT_OF(members); member++) {
        size_t length = strlen(member->name);
        if (section.size <= length || section.bytes[length] != '\n' ||
            !span_starts_with(section, span_of(member->name)))
            continue;
        FILE *out = must(fopen(member->path, "w"));
        member->write(out, span_between(section, length + 1, section.size));
        member->is_written = true;
        if (fclose(out))
            abort();
    }
}

void bundle_unpack(const char *bytes, size_t size)
{
    struct span all = { bytes, size };

    for (size_t i = 0; i < COUNT_OF(folders); i++)
        mkdir(folders[i], 0700);
    for (size_t at = strlen(MARK) - 1, end; at < size; at = end + strlen(MARK)) {
        const char *next = memmem(bytes + at, size - at, MARK, strlen(MARK));
        end = next ? (size_t)(next - bytes) : size;
        unpack_member(span_between(all, at, end));
    }
    rmdir("src/.requant"); /* if it is empty: it would mark a source as unfinished */
}

void bundle_remove(void)
{
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        if (members[i].is_written)
            unlink(members[i].path);
        members[i].is_written = false;
    }
    for (size_t i = COUNT_OF(folders); i--;)
        rmdir(folders[i]);
}
