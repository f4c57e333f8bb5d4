/* A block size is never derived from the shapes: with a short last block, that gives a wrong one.
 * Each known layout is tried instead, and must match exactly. */
#include "formats/dialects/scale_grid.h"

#include <inttypes.h>

static const struct scale_block usual_block = { 128, 128 }, microscaling_block = { 1, 32 };

static struct scale_grid grid_of(const struct tensor *tensor, uint64_t slab_rows,
                                 struct scale_block block)
{
    return (struct scale_grid){ slab_rows,
                                { MIN(block.rows, slab_rows), MIN(block.cols, tensor->cols) },
                                divide_up(slab_rows, block.rows),
                                divide_up(tensor->cols, block.cols) };
}

static uint64_t slab_rows_of(const struct tensor *tensor)
{
    return tensor->shape.rank < 2 ? 1 : tensor->shape.dims[tensor->shape.rank - 2];
}

/* Whether the scale's shape is the tensor's leading dimensions followed by `tail`. */
static bool scale_ends_in(const struct tensor *tensor, int length, const uint64_t *tail)
{
    int leading = MAX(tensor->shape.rank - 2, 0);
    uint64_t dims[MAX_RANK + 2];

    for (int i = 0; i < leading + length; i++)
        dims[i] = i < leading ? tensor->shape.dims[i] : tail[i - leading];
    return shape_equal(tensor->scale->shape, (struct shape){ leading + length, dims });
}

static bool fits(const struct tensor *tensor, struct scale_grid grid)
{
    return scale_ends_in(tensor, 2, (uint64_t[]){ grid.rows, grid.cols }) ||
           scale_ends_in(tensor, 4, (uint64_t[]){ grid.rows, 1, grid.cols, 1 }); /* ModelOpt */
}

/* Returns how many different grids of the config's block sizes fit. */
static int fit_declared(struct tensor *tensor, const struct dialect *dialect)
{
    int found = 0;

    for (size_t i = 0; i < dialect->block_count; i++) {
        struct scale_grid grid = grid_of(tensor, slab_rows_of(tensor), dialect->blocks[i]);
        if (!fits(tensor, grid))
            continue;
        found += !found || grid.block.rows != tensor->grid.block.rows ||
                 grid.block.cols != tensor->grid.block.cols;
        tensor->grid = grid;
    }
    return found;
}

static bool try_grid(struct tensor *tensor, struct scale_block block)
{
    tensor->grid = grid_of(tensor, slab_rows_of(tensor), block);
    return fits(tensor, tensor->grid);
}

/* The layouts that need no word from the config. */
static bool fit_undeclared(struct tensor *tensor, const struct dialect *dialect)
{
    const struct stored_tensor *scale = tensor->scale;
    uint64_t slab_rows = slab_rows_of(tensor);
    struct scale_block row = { 1, tensor->cols }, slab = { slab_rows, tensor->cols };

    if (scale->shape.rank <= 1 && shape_elements(scale->shape) == 1) {
        tensor->grid =
            grid_of(tensor, tensor->rows, (struct scale_block){ tensor->rows, tensor->cols });
        return true;
    }
    if (try_grid(tensor, row) || scale_ends_in(tensor, 1, &slab_rows))
        return true;
    /* Transposed experts have their output channels in columns. */
    if (matches_any(tensor->name, LIST("*.experts.*gate_up_proj*", "*.experts.*down_proj*")) &&
        slab_rows > 1 && tensor->cols > 1 && try_grid(tensor, (struct scale_block){ slab_rows, 1 }))
        return true;
    if (dtype_bytes(scale->dtype) == 1 && try_grid(tensor, microscaling_block))
        return true;
    /* Beside a block size in the config, a 1 x 1 grid is a wrong grid. */
    if ((try_grid(tensor, slab) && !dialect->block_count) || scale_ends_in(tensor, 0, NULL))
        return true;
    return !dialect->block_count && !dialect->format && try_grid(tensor, usual_block);
}

int scale_grid_fit(struct tensor *tensor, const struct dialect *dialect, struct error *err)
{
    const struct stored_tensor *scale = tensor->scale;

    if (!tensor->rows || !tensor->cols)
        return 0;
    int declared = fit_declared(tensor, dialect);
    if (declared > 1)
        return refuse(err,
                      "%s: %s fits several of the block sizes in %s; keep only the right one there",
                      scale->file->path, scale->name, dialect->path);
    if (declared || fit_undeclared(tensor, dialect))
        return 0;

    struct scale_block block = dialect->block_count ? dialect->blocks[0] : usual_block;
    struct scale_grid wanted = grid_of(tensor, slab_rows_of(tensor), block);
    return refuse(err,
                  "%s: scale %s has shape %s, but its weight %s needs one scale, one per row, or "
                  "a grid of [%" PRIu64 ", %" PRIu64 "] for blocks of %" PRIu64 "x%" PRIu64
                  "; correct the block size in config.json, or if that is right, " DECODE_REMEDY,
                  scale->file->path, scale->name, shape_text(scale->shape).text,
                  shape_text(tensor->shape).text, wanted.rows, wanted.cols, block.rows, block.cols);
}
