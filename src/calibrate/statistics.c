#include "src/calibrate/statistics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static json_object *metadata_of(const struct checkpoint *file)
{
    return file && !file->folder ? file->shards.shards[0].header.metadata : NULL;
}

bool is_statistics_file(const char *path)
{
    struct error ignored = { 0 };
    struct checkpoint *file = checkpoint_open(path, &ignored);
    bool found = json_member(metadata_of(file), VERSION_KEY) != NULL;

    checkpoint_close(file);
    return found;
}

static int check_origin(struct statistics *statistics, uint64_t model_hash, struct error *err)
{
    json_object *metadata = metadata_of(statistics->file);
    const char *path = statistics->file->path, *version = json_string(metadata, VERSION_KEY);

    if (!version)
        return refuse(err, "%s: not a statistics file; make one with `requant calibrate`", path);
    if (!text_is(version, STATISTICS_VERSION))
        return refuse(
            err, "%s: statistics of version %s, from a newer requant; upgrade, or calibrate again",
            path, version);
    if (!text_is(json_string(metadata, MODEL_KEY), hash_text(model_hash).text))
        return refuse(err, "%s: made from another model than %s; calibrate this one", path,
                      statistics->model->checkpoint->path);
    const char *text = json_string(metadata, TEXT_KEY);
    statistics->text_hash = text ? strtoull(text, NULL, 16) : 0;
    return 0;
}

/* Reads a tensor whose values must all be finite and above `least`. NULL on failure. */
static const struct tensor *load(struct statistics *statistics, const char *owner, const char *leaf,
                                 float least, float *out, size_t count, struct error *err)
{
    struct checkpoint *file = statistics->file;
    const struct stored_tensor *stored = shards_find(&file->shards, owner, leaf);
    bool is_sound = stored && stored->dtype == DTYPE_F32 && stored->size == count * sizeof(float);

    if (is_sound && input_read(stored->file, stored->offset, out, stored->size, err))
        return NULL;
    for (size_t i = 0; i < count && is_sound; i++)
        is_sound = isfinite(out[i]) && out[i] > least;
    if (!is_sound) {
        error_add(err, BLAME_INPUT, "%s: %s%s is missing or damaged; calibrate again", file->path,
                  owner, leaf);
        return NULL;
    }
    statistics->hash = XXH3_64bits_withSeed(out, stored->size, statistics->hash);
    return table_get(&file->by_name, stored->name);
}

/* A range that does not hold 0 would give a zero point outside INT8. */
static bool has_sound_ranges(const struct place_summary *summary)
{
    for (int smoothed = 0; smoothed < 2; smoothed++)
        for (enum goal goal = 0; goal < GOAL_COUNT; goal++) {
            struct range range = summary->outcomes[smoothed][goal].range;
            if (range.low > 0 || range.high < 0 || !isfinite(range.high - range.low))
                return false;
        }
    return true;
}

static int load_all(struct statistics *statistics, struct error *err)
{
    const struct model *model = statistics->model;
    struct arena *arena = &statistics->file->arena;

    statistics->summaries =
        arena_allocate(arena, model->places.count, sizeof *statistics->summaries);
    statistics->divisors =
        arena_allocate(arena, model->places.count, sizeof(const struct tensor *));
    statistics->peaks = arena_allocate(arena, model->block_count, sizeof *statistics->peaks);
    for (size_t i = 0; i < model->places.count; i++) {
        const struct place *place = model->places.items[i];
        float summary[SUMMARY_VALUES], *divisors = allocate_floats(GOAL_COUNT * place->width);
        statistics->divisors[i] =
            load(statistics, place->name, ".divisors", 0, divisors, GOAL_COUNT * place->width, err);
        free(divisors);
        if (!statistics->divisors[i] ||
            !load(statistics, place->name, ".summary", -INFINITY, summary, SUMMARY_VALUES, err))
            return -1;
        memcpy(&statistics->summaries[i], summary, sizeof summary);
        if (!has_sound_ranges(&statistics->summaries[i]))
            return refuse(err, "%s: %s.summary is damaged; calibrate again", statistics->file->path,
                          place->name);
    }
    for (size_t i = 0; i < model->block_count; i++)
        if (!load(statistics, model->blocks[i].name, ".peak", -1, &statistics->peaks[i], 1, err))
            return -1;
    return 0;
}

/* The usual remedy for a bad file, to download it again, does not apply. */
static struct checkpoint *open_file(const char *path, struct error *err)
{
    struct error why = { 0 };
    struct checkpoint *file = checkpoint_open(path, &why);

    if (why.blame == BLAME_INPUT)
        error_add(err, BLAME_INPUT, "%.*s; make the statistics with `requant calibrate`",
                  (int)strcspn(why.message, ";\n"), why.message);
    else if (!file)
        *err = why;
    return file;
}

struct statistics *statistics_open(const char *path, const struct model *model, uint64_t model_hash,
                                   struct error *err)
{
    struct statistics *statistics = allocate(1, sizeof *statistics);

    statistics->model = model;
    statistics->file = open_file(path, err);
    if (statistics->file && !check_origin(statistics, model_hash, err) &&
        !load_all(statistics, err))
        return statistics;
    statistics_close(statistics);
    return NULL;
}

void statistics_close(struct statistics *statistics)
{
    if (statistics)
        checkpoint_close(statistics->file);
    free(statistics);
}

static int by_value(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

void statistics_report_experts(const struct statistics *statistics, struct reporter *reporter)
{
    const struct model *model = statistics->model;
    float *tokens = allocate(model->places.count, sizeof *tokens);
    struct name_list starved = { 0 };
    size_t count = 0;
    char text[256];

    for (size_t i = 0; i < model->places.count; i++) {
        const char *name = model->places.items[i]->name;
        if (!model->places.items[i]->is_routed)
            continue;
        tokens[count++] = statistics->summaries[i].tokens;
        snprintf(text, sizeof text, "%.*s (%.0f)", (int)(last_part(name, '.') - 1 - name), name,
                 tokens[count - 1]);
        if (tokens[count - 1] < LEAST_EXPERT_TOKENS)
            name_list_add(&starved, text);
    }
    qsort(tokens, count, sizeof *tokens, by_value);
    if (count)
        report_note(reporter, "tokens per expert: least %.0f, median %.0f, most %.0f", tokens[0],
                    tokens[count / 2], tokens[count - 1]);
    if (starved.count)
        report_note(reporter,
                    "%zu of %zu experts saw under %d tokens, so their down_proj is rounded without "
                    "smoothing: %s",
                    starved.count, count, LEAST_EXPERT_TOKENS, starved.text);
    free(tokens);
}
