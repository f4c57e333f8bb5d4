#include "tests/support/output.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#include "tests/support/run.h"

static enum dtype dtype_named(const char *name)
{
    enum dtype dtype = DTYPE_COUNT - 1;

    while (dtype && strcmp(dtype_name(dtype), name) != 0)
        dtype--;
    cr_assert(dtype, "unknown dtype %s", name);
    return dtype;
}

static struct shape shape_of(json_object *entry)
{
    struct shape shape = { .rank = (int)json_object_array_length(json_at(entry, "/shape")) };

    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = count_at(entry, text("/shape/%d", i));
    return shape;
}

/* Returns the size of the data, which the entries must tile in their own order. */
static size_t read_shard(struct model *model, const char *path)
{
    struct bytes file = read_file(path);
    size_t start = 8 + load_code(I64, file.data, 0), offset = 0;

    cr_assert(start <= file.size && start % 8 == 0, "%s: data starts at %zu", path, start);
    json_object *header = parse_strict_json(file.data + 8, start - 8);
    cr_assert_str_eq(string_at(header, "/__metadata__/format"), "pt");
    json_object_object_del(header, "__metadata__");
    json_object_object_foreach (header, name, entry) {
        cr_assert_null(find_tensor(model, name), "%s: a second %s", path, name);
        struct tensor *tensor =
            add_hole(model, name, dtype_named(string_at(entry, "/dtype")), shape_of(entry));
        tensor->data = (uint8_t *)file.data + start + offset;
        cr_assert_eq(count_at(entry, "/data_offsets/0"), offset, "%s: start of %s", path, name);
        offset += tensor_bytes(tensor);
        cr_assert_eq(count_at(entry, "/data_offsets/1"), offset, "%s: end of %s", path, name);
    }
    cr_assert_eq(start + offset, file.size, "%s: size", path);
    return offset;
}

struct naming {
    const char *stem;
    bool numbers_lone_shard;
    int count;
};

static const char *file_of(struct naming naming, int shard)
{
    return naming.count > 1 || naming.numbers_lone_shard
               ? text("%s-%05d-of-%05d.safetensors", naming.stem, shard + 1, naming.count)
               : text("%s.safetensors", naming.stem);
}

static void check_index(const struct model *model, const char *folder, struct naming naming,
                        size_t bytes)
{
    json_object *index = read_json(text("%s/%s.safetensors.index.json", folder, naming.stem));
    json_object *map = json_at(index, "/weight_map");
    int count = 0;

    cr_assert_eq(count_at(index, "/metadata/total_size"), bytes);
    EACH_TENSOR (tensor, model) {
        cr_assert_str_eq(string_at(json_object_object_get(map, tensor->name), ""),
                         file_of(naming, tensor->shard));
        count++;
    }
    cr_assert_eq(json_object_object_length(map), count);
}

static void check_record(json_object *record, const char *folder)
{
    const char *path = text("%s/%s", folder, string_at(record, "/name"));
    struct bytes file = read_file(path);
    size_t window = 0;

    cr_assert_eq(count_at(record, "/bytes"), file.size, "%s: size in the manifest", path);
    for (size_t at = 0; at < file.size || !window; at += WINDOW_BYTES, window++) {
        size_t size = file.size - at < WINDOW_BYTES ? file.size - at : WINDOW_BYTES;
        cr_assert_str_eq(string_at(record, text("/xxh3/%zu", window)),
                         text("%016" PRIx64, (uint64_t)XXH3_64bits(file.data + at, size)),
                         "%s: checksum %zu", path, window);
    }
    cr_assert_eq(json_object_array_length(json_at(record, "/xxh3")), window);
}

static void check_manifest(const char *folder, struct naming naming)
{
    json_object *manifest = read_json(text("%s/" MANIFEST_NAME, folder));
    json_object *files = json_at(manifest, "/files");

    cr_assert_eq(count_at(manifest, "/format_version"), 1);
    cr_assert_eq(count_at(manifest, "/window_bytes"), WINDOW_BYTES);
    for (size_t i = 0; i < json_object_array_length(files); i++)
        check_record(json_object_array_get_idx(files, i), folder);
    for (int shard = 0; shard < naming.count; shard++)
        expect_text(json_object_to_json_string(files), file_of(naming, shard));
}

struct model *read_output_named(const char *folder, const char *stem, bool numbers_lone_shard)
{
    struct model *model = zeroed(sizeof *model);
    struct naming naming = { stem, numbers_lone_shard, 0 };
    const char *config = text("%s/config.json", folder);
    size_t bytes = 0;

    for (const char **name = list_files(folder); *name; name++) {
        cr_assert(!matches("*.partial", *name), "%s was left behind", *name);
        naming.count += matches("*.safetensors", *name) && !strchr(*name, '/');
    }
    cr_assert(naming.count, "%s%s has no shards", current_case(), folder);
    for (int shard = 0; shard < naming.count; shard++) {
        model->shard = shard;
        bytes += read_shard(model, text("%s/%s", folder, file_of(naming, shard)));
    }
    check_index(model, folder, naming, bytes);
    check_manifest(folder, naming);
    model->config = exists(config) ? read_json(config) : NULL;
    return model;
}

struct model *read_output(const char *folder)
{
    return read_output_named(folder, "model", false);
}

struct tensor *get_tensor(const struct model *model, const char *name)
{
    struct tensor *tensor = find_tensor(model, name);

    cr_assert(tensor, "%sno tensor %s", current_case(), name);
    return tensor;
}

const char *fingerprint(const char *folder)
{
    const char *all = "";

    for (const char **name = list_files(folder); *name; name++) {
        if (matches(".requant/*", *name))
            continue;
        struct bytes file = read_file(text("%s/%s", folder, *name));
        all =
            text("%s%s %016" PRIx64 "\n", all, *name, (uint64_t)XXH3_64bits(file.data, file.size));
    }
    return all;
}

void expect_fingerprint(const char *folder, const char *wanted)
{
    const char *found = fingerprint(folder);
    cr_assert_str_eq(found, wanted, "%s%s holds\n%sand not\n%s", current_case(), folder, found,
                     wanted);
}

void expect_unfinished(const char *folder)
{
    cr_assert(!exists(text("%s/config.json", folder)), "%s%s looks whole", current_case(), folder);
}
