#include "src/model/cache_rounding.h"

#include <inttypes.h>
#include <math.h>

#include "base/parallel.h"
#include "src/model/roles.h"
#include "src/source/numbers.h"

/* A tensor may have one number for each channel, for each head, or for all. */
static int read_for_channel(const struct stored_tensor *stored, uint64_t channel, uint64_t width,
                            float *out, struct error *err)
{
    uint64_t count = shape_elements(stored->shape);

    if (!count || width % count)
        return refuse(err,
                      "%s: %s has %" PRIu64 " elements for %" PRIu64
                      " channels; quantize the model again",
                      stored->file->path, stored->name, count, width);
    return read_numbers(stored, channel / (width / count), out, 1, err);
}

/* `offset` may be NULL. */
static int read_grids(struct affine *grids, uint64_t width, const struct stored_tensor *scale,
                      const struct stored_tensor *offset, struct error *err)
{
    for (uint64_t i = 0; i < width; i++) {
        struct affine *grid = &grids[i];
        if (read_for_channel(scale, i, width, &grid->scale, err) ||
            (offset && read_for_channel(offset, i, width, &grid->zero_point, err)))
            return -1;
        if (!isfinite(grid->scale) || grid->scale <= 0 || !isfinite(grid->zero_point))
            return refuse(err,
                          "%s: %s has a scale of %g and an offset of %g; quantize the model again",
                          scale->file->path, scale->name, grid->scale, grid->zero_point);
    }
    return 0;
}

int cache_rounding_read(struct cache_rounding *rounding, const struct linear *keys,
                        const struct checkpoint *checkpoint, struct arena *arena, struct error *err)
{
    const char *attention = sibling_of(keys->name, "", arena);

    *rounding = (struct cache_rounding){ .code = dialect_cache_code(&checkpoint->dialect) };
    for (size_t half = 0; half < CACHE_HALVES && rounding->code; half++) {
        struct cache_names names = cache_names[rounding->code][half];
        const struct stored_tensor *scale =
            shards_find(&checkpoint->shards, attention, names.scale);
        struct affine *grids = arena_allocate(arena, keys->rows, sizeof *grids);

        if (!scale)
            return refuse(err,
                          "%s: the KV cache is described as quantized, but %s%s is missing; "
                          "quantize the model again",
                          checkpoint->path, attention, names.scale);
        if (read_grids(grids, keys->rows, scale,
                       shards_find(&checkpoint->shards, attention, names.offset), err))
            return -1;
        rounding->grids[half] = grids;
    }
    return 0;
}

struct cache_entries {
    const struct cache_rounding *rounding;
    struct matrix halves[CACHE_HALVES];
};

static void round_token(void *context, size_t token)
{
    const struct cache_entries *job = context;

    for (size_t half = 0; half < CACHE_HALVES; half++)
        for (size_t i = 0; i < job->halves[half].cols; i++)
            round_to_grid(job->rounding->code, row_of(job->halves[half], token) + i, 1,
                          job->rounding->grids[half][i]);
}

void round_cache(const struct cache_rounding *rounding, struct matrix keys, struct matrix values,
                 unsigned threads)
{
    struct cache_entries job = { rounding, { [CACHE_KEYS] = keys, [CACHE_VALUES] = values } };

    if (rounding->code)
        parallel_for_rows(threads, keys.rows, round_token, &job);
}
