#include "formats/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

enum { CHECKSUM_DIGITS = 16 };

void manifest_write_record(FILE *out, const struct file_record *record)
{
    fputs("{\"name\": ", out);
    json_write_string(out, record->name);
    fprintf(out, ", \"bytes\": %" PRIu64 ", \"xxh3\": [", record->size);
    for (uint64_t i = 0; i < window_count(record->size); i++)
        fprintf(out, "%s\"%016" PRIx64 "\"", i ? ", " : "", record->checksums[i]);
    fputs("]}", out);
}

bool manifest_parse_record(json_object *entry, struct arena *arena, struct file_record *record)
{
    const char *name = json_string(entry, "name");
    int64_t size = json_integer(entry, "bytes", -1);
    json_object *checksums = json_member(entry, "xxh3");
    size_t count = json_length(checksums);

    if (!name || !is_contained_path(name) || size < 0 || count != window_count(size))
        return false;
    *record = (struct file_record){ arena_printf(arena, "%s", name), size,
                                    arena_allocate(arena, count, sizeof(uint64_t)) };
    for (size_t i = 0; i < count; i++) {
        const char *digits = json_text(json_object_array_get_idx(checksums, i));
        if (!digits || strspn(digits, "0123456789abcdef") != CHECKSUM_DIGITS ||
            digits[CHECKSUM_DIGITS])
            return false;
        record->checksums[i] = strtoull(digits, NULL, 16);
    }
    return true;
}

const char *manifest_text(const struct file_record *records, size_t count, json_object *options,
                          struct arena *arena)
{
    struct text_stream stream;
    FILE *out = text_stream_open(&stream);

    fprintf(out,
            "{\n  \"format_version\": %d,\n  \"generator\": \"requant " REQUANT_VERSION "\",\n"
            "  \"options\": %s,\n  \"window_bytes\": %" PRIu64 ",\n  \"files\": [",
            MANIFEST_VERSION, json_compact(options), WINDOW_BYTES);
    for (size_t i = 0; i < count; i++) {
        fputs(i ? ",\n    " : "\n    ", out);
        manifest_write_record(out, &records[i]);
    }
    fputs("\n  ]\n}\n", out);
    return text_stream_close(&stream, arena);
}
