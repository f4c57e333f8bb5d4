#include "formats/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "formats/json.h"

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

struct manifest_reader {
    struct arena *arena;
    file_record_list *records;
    int64_t version;
};

static int read_record(struct json_cursor *cursor, void *context)
{
    struct manifest_reader *reader = context;
    struct file_record record;
    json_object *entry;

    if (json_take(cursor, JSON_MAX_TREE_BYTES, &entry))
        return -1;
    bool is_sound = manifest_parse_record(entry, reader->arena, &record);
    json_object_put(entry);
    if (!is_sound)
        return refuse(cursor->err, "%s: entry %zu is damaged; copy the file again", cursor->path,
                      reader->records->count + 1);
    array_push(reader->records, record);
    return 0;
}

/* We write the version first, so another version's entries are passed over. */
static int read_member(struct json_cursor *cursor, const char *key, void *context)
{
    struct manifest_reader *reader = context;
    json_object *value;

    if (text_is(key, "files") && (!reader->version || reader->version == MANIFEST_VERSION))
        return json_walk_array(cursor, read_record, reader);
    if (json_take(cursor, JSON_MAX_TREE_BYTES, &value))
        return -1;
    if (text_is(key, "format_version"))
        reader->version = json_object_get_int64(value);
    json_object_put(value);
    return 0;
}

static int read_members(struct json_cursor *cursor, void *reader)
{
    return json_walk_object(cursor, read_member, reader);
}

int manifest_read(const char *path, struct arena *arena, file_record_list *records,
                  struct error *err)
{
    struct manifest_reader reader = { arena, records, 0 };

    if (json_visit_file(path, read_members, &reader, err))
        return -1;
    if (reader.version > MANIFEST_VERSION)
        return refuse(err, "%s: version %" PRId64 " is from a newer requant; upgrade to check it",
                      path, reader.version);
    if (reader.version != MANIFEST_VERSION || !records->count)
        return refuse(err, "%s: has no version or no files; copy it again", path);
    return 0;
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
