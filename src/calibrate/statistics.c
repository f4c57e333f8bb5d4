#include "src/calibrate/statistics.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "src/calibrate/fingerprint.h"

#define STATISTICS_REMEDY "copy the file anew, or calibrate again"

static json_object *metadata_of(const struct checkpoint *file)
{
    return file && !file->folder ? file->shards.shards[0].header.metadata : NULL;
}

uint64_t statistics_checksum(uint64_t header_checksum, size_t index, const void *values,
                             size_t size)
{
    return XXH3_64bits_withSeed(values, size, header_checksum + index);
}

/* The metadata lies in this part of the file. */
struct file_start {
    char bytes[512];
};

static struct file_start read_start(const char *path)
{
    struct file_start start = { 0 };
    struct error ignored = { 0 };
    struct input_file file;

    if (!input_open(&file, path, &ignored))
        input_read(&file, 0, start.bytes, MIN(sizeof start.bytes, file.size), &ignored);
    input_close(&file);
    return start;
}

static bool holds(const struct file_start *start, const char *text)
{
    return memmem(start->bytes, sizeof start->bytes, text, strlen(text)) != NULL;
}

/* Two of the three keys will do, for one may be where the damage is. Unlike any text that quotes
 * them, the file has zeros in the length of its header. */
static bool starts_like_statistics(const char *path)
{
    static const char *const keys[] = { "\"" VERSION_KEY "\":", "\"" MODEL_KEY "\":",
                                        "\"" TEXT_KEY "\":" };
    struct file_start start = read_start(path);
    size_t found = 0;

    for (size_t i = 0; i < COUNT_OF(keys); i++)
        found += holds(&start, keys[i]);
    return found >= 2 && memchr(start.bytes, 0, sizeof(uint64_t));
}

enum precision statistics_precision(const char *path)
{
    struct file_start start = read_start(path);

    return holds(&start, "\"" PRECISION_KEY "\":") ? PRECISION_BF16 : PRECISION_F32;
}

bool is_statistics_file(const char *path)
{
    struct error ignored = { 0 };
    struct checkpoint *file = checkpoint_open(path, &ignored);
    bool found = json_member(metadata_of(file), VERSION_KEY) != NULL;

    checkpoint_close(file);
    return found || starts_like_statistics(path);
}

static uint64_t header_checksum(const struct statistics *statistics)
{
    return statistics->file->shards.shards[0].header.hash;
}

static int check_checksum(const struct statistics *statistics, size_t index, uint64_t computed,
                          const char *what, struct error *err)
{
    const struct stored_tensor *checksums = statistics->checksums;
    uint64_t stored;

    if (input_read(checksums->file, checksums->offset + index * sizeof stored, &stored,
                   sizeof stored, err))
        return -1;
    if (stored != computed)
        return refuse(err, "%s: %s is damaged: its checksum differs; " STATISTICS_REMEDY,
                      statistics->file->path, what);
    return 0;
}

static int check_header(struct statistics *statistics, struct error *err)
{
    const struct shard_set *shards = &statistics->file->shards;
    const char *path = statistics->file->path;
    const char *version = json_string(metadata_of(statistics->file), VERSION_KEY);

    if (!version && starts_like_statistics(path))
        return refuse(err, "%s: its header is damaged; " STATISTICS_REMEDY, path);
    if (!version)
        return refuse(err, "%s: not a statistics file; make one with `requant calibrate`", path);
    if (text_is(version, "1"))
        return 0;
    if (!text_is(version, STATISTICS_VERSION))
        return refuse(err,
                      "%s: statistics of version %s, from a newer requant, or damaged; upgrade, or "
                      "calibrate again",
                      path, version);
    size_t count = shards->tensors.count;
    statistics->checksums = table_get(&shards->by_name, CHECKSUMS_NAME);
    if (!statistics->checksums || statistics->checksums->size != count * sizeof(uint64_t))
        return refuse(err, "%s: its checksums are missing or damaged; " STATISTICS_REMEDY, path);
    return check_checksum(statistics, count - 1, header_checksum(statistics), "its header", err);
}

static int check_origin(struct statistics *statistics, uint64_t model_hash, struct error *err)
{
    json_object *metadata = metadata_of(statistics->file);
    const char *text = json_string(metadata, TEXT_KEY);

    if (!statistics->checksums)
        model_hash = version_1_fingerprint(statistics->model, model_hash);
    if (!text_is(json_string(metadata, MODEL_KEY), hash_text(model_hash).text))
        return refuse(err, "%s: made from another model than %s; calibrate this one",
                      statistics->file->path, statistics->model->checkpoint->path);
    statistics->text_hash = text ? strtoull(text, NULL, 16) : 0;
    return 0;
}

static int read_values(const struct statistics *statistics, const struct stored_tensor *stored,
                       float *out, struct error *err)
{
    size_t index = stored - statistics->file->shards.tensors.items;

    if (input_read(stored->file, stored->offset, out, stored->size, err))
        return -1;
    if (!statistics->checksums)
        return 0;
    return check_checksum(
        statistics, index,
        statistics_checksum(header_checksum(statistics), index, out, stored->size), stored->name,
        err);
}

/* Reads a tensor whose values must all be finite and above `least`. NULL on failure. */
static const struct stored_tensor *read_sound(const struct statistics *statistics,
                                              const char *owner, const char *leaf, float least,
                                              float *out, size_t count, struct error *err)
{
    const struct checkpoint *file = statistics->file;
    const struct stored_tensor *stored = shards_find(&file->shards, owner, leaf);
    bool is_sound = stored && stored->dtype == DTYPE_F32 && stored->size == count * sizeof(float);

    if (is_sound && read_values(statistics, stored, out, err))
        return NULL;
    for (size_t i = 0; i < count && is_sound; i++)
        is_sound = isfinite(out[i]) && out[i] > least;
    if (!is_sound)
        error_add(err, BLAME_INPUT, "%s: %s%s is missing or damaged; calibrate again", file->path,
                  owner, leaf);
    return is_sound ? stored : NULL;
}

/* The same, for values that the hash covers. */
static const struct tensor *load(struct statistics *statistics, const char *owner, const char *leaf,
                                 float least, float *out, size_t count, struct error *err)
{
    const struct stored_tensor *stored =
        read_sound(statistics, owner, leaf, least, out, count, err);

    if (!stored)
        return NULL;
    statistics->hash = XXH3_64bits_withSeed(out, stored->size, statistics->hash);
    return table_get(&statistics->file->by_name, stored->name);
}

int statistics_read_cache(const struct statistics *statistics, const struct sublayer *sublayer,
                          float *peaks, struct error *err)
{
    size_t count = CACHE_HALVES * cache_keys_of(sublayer)->rows;

    if (!shards_find(&statistics->file->shards, sublayer->name, ".cache"))
        return refuse(err,
                      "%s: an earlier requant made it, which did not measure the KV cache; "
                      "calibrate again, or leave out --kv-cache",
                      statistics->file->path);
    return read_sound(statistics, sublayer->name, ".cache", -1, peaks, count, err) ? 0 : -1;
}

static int check_cache(const struct statistics *statistics, const struct sublayer *sublayer,
                       struct error *err)
{
    const struct linear *keys = cache_keys_of(sublayer);

    if (!keys || !shards_find(&statistics->file->shards, sublayer->name, ".cache"))
        return 0;
    float *peaks = allocate_floats(CACHE_HALVES * keys->rows);
    int status = statistics_read_cache(statistics, sublayer, peaks, err);
    free(peaks);
    return status;
}

/* A range that does not hold 0 would give a zero point outside INT8. */
static bool has_sound_ranges(const struct outcome *outcomes)
{
    for (enum goal goal = 0; goal < GOAL_COUNT; goal++) {
        struct range range = outcomes[goal].range;
        if (range.low > 0 || range.high < 0 || !isfinite(range.high - range.low))
            return false;
    }
    return true;
}

static int load_sensitivities(struct statistics *statistics, struct error *err)
{
    const struct model *model = statistics->model;

    for (size_t i = 0; i < model->groups.count; i++) {
        const char *group = model->groups.items[i];
        float values[SENSITIVITY_VALUES];
        if (!shards_find(&statistics->file->shards, group, ".sensitivity"))
            continue;
        if (!load(statistics, group, ".sensitivity", -FLT_MIN, values, SENSITIVITY_VALUES, err))
            return -1;
        table_add(&statistics->sensitivities, group,
                  arena_copy(&statistics->file->arena, values, sizeof values));
    }
    statistics->measures_closely = json_string(metadata_of(statistics->file), SENSITIVITY_KEY);
    return 0;
}

static int load_all(struct statistics *statistics, struct error *err)
{
    const struct model *model = statistics->model;
    struct arena *arena = &statistics->file->arena;

    statistics->summaries =
        arena_allocate(arena, model->inputs.count, sizeof *statistics->summaries);
    statistics->divisors =
        arena_allocate(arena, model->inputs.count, sizeof(const struct tensor *));
    statistics->peaks =
        arena_allocate(arena, calibrated_sublayers(model), sizeof *statistics->peaks);
    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        float summary[SUMMARY_VALUES], *divisors = allocate_floats(GOAL_COUNT * input->width);
        statistics->divisors[i] =
            load(statistics, input->name, ".divisors", 0, divisors, GOAL_COUNT * input->width, err);
        free(divisors);
        if (!statistics->divisors[i] ||
            !load(statistics, input->name, ".summary", -INFINITY, summary, SUMMARY_VALUES, err))
            return -1;
        memcpy(&statistics->summaries[i], summary, sizeof summary);
        if (!has_sound_ranges(statistics->summaries[i].plain) ||
            !has_sound_ranges(statistics->summaries[i].smoothed))
            return refuse(err, "%s: %s.summary is damaged; calibrate again", statistics->file->path,
                          input->name);
    }
    for (size_t i = 0; i < calibrated_sublayers(model); i++)
        if (!load(statistics, model->sublayers[i].name, ".peak", -1, &statistics->peaks[i], 1,
                  err) ||
            check_cache(statistics, &model->sublayers[i], err))
            return -1;
    return load_sensitivities(statistics, err);
}

/* The usual remedy for a bad file, to download it again, does not apply. */
static struct checkpoint *open_file(const char *path, struct error *err)
{
    struct error why = { 0 };
    struct checkpoint *file = checkpoint_open(path, &why);

    if (why.blame == BLAME_INPUT)
        error_add(err, BLAME_INPUT, "%s; make the statistics with `requant calibrate`",
                  why.first.cause);
    else if (!file)
        *err = why;
    return file;
}

struct statistics *statistics_open(const char *path, struct model *model, uint64_t model_hash,
                                   struct error *err)
{
    struct statistics *statistics = allocate(1, sizeof *statistics);

    statistics->model = model;
    statistics->file = open_file(path, err);
    if (statistics->file && model->mtp &&
        !shards_find(&statistics->file->shards, model->sublayers[model->sublayer_count].name,
                     ".peak"))
        model_drop_mtp(model);
    if (statistics->file && !check_header(statistics, err) &&
        !check_origin(statistics, model_hash, err) && !load_all(statistics, err))
        return statistics;
    statistics_close(statistics);
    return NULL;
}

void statistics_close(struct statistics *statistics)
{
    if (!statistics)
        return;
    table_free(&statistics->sensitivities);
    checkpoint_close(statistics->file);
    free(statistics);
}
