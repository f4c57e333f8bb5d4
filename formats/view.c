#include "formats/view.h"

#include <string.h>

static struct view view_of(const struct tensor *tensor)
{
    uint64_t slab_rows = tensor->shape.dims[tensor->shape.rank - 2];

    if (tensor->storage == STORAGE_VIEW)
        return *tensor->view;
    return (struct view){ *tensor, slab_rows, { 0, slab_rows, 1 }, .cols = { 0, tensor->cols, 1 } };
}

static void narrow_slice(struct slice *slice, struct slice part)
{
    *slice = (struct slice){ slice->first + part.first * slice->step, part.count,
                             slice->step * part.step };
}

/* The base's codes can be taken over only while a row of the view has whole blocks. */
static void describe_codes(struct tensor *tensor, const struct view *view)
{
    const struct scale_grid *grid = &view->base.grid;
    bool has_whole_rows = view->is_transposed ? view->rows.count == view->base_slab_rows
                                              : view->cols.count == view->base.cols;

    if (view->is_transposed)
        tensor->grid = (struct scale_grid){
            view_slab_rows(view), { grid->block.cols, grid->block.rows }, grid->cols, grid->rows
        };
    if (!has_whole_rows)
        tensor->code = CODE_FLOAT;
}

static struct tensor tensor_of(const struct view *view, const char *name, struct arena *arena)
{
    struct tensor tensor = view->base;
    int rank = tensor.shape.rank;
    uint64_t dims[MAX_RANK];

    tensor.name = name;
    if (!view->is_transposed && view->rows.count == view->base_slab_rows &&
        view->cols.count == tensor.cols)
        return tensor;
    memcpy(dims, tensor.shape.dims, rank * sizeof *dims);
    dims[rank - 2] = view_slab_rows(view);
    dims[rank - 1] = view->is_transposed ? view->rows.count : view->cols.count;
    tensor.shape = shape_make(arena, rank, dims);
    tensor.rows = shape_elements((struct shape){ rank - 1, dims });
    tensor.cols = dims[rank - 1];
    tensor.storage = STORAGE_VIEW;
    tensor.view = arena_copy(arena, view, sizeof *view);
    describe_codes(&tensor, view);
    return tensor;
}

struct tensor view_transposed(const struct tensor *tensor, struct arena *arena)
{
    struct view view = view_of(tensor);

    view.is_transposed = !view.is_transposed;
    return tensor_of(&view, tensor->name, arena);
}

struct tensor view_rows(const struct tensor *tensor, struct slice rows, struct arena *arena)
{
    struct view view = view_of(tensor);

    narrow_slice(view.is_transposed ? &view.cols : &view.rows, rows);
    return tensor_of(&view, tensor->name, arena);
}

struct tensor view_columns(const struct tensor *tensor, struct slice cols, struct arena *arena)
{
    struct view view = view_of(tensor);

    narrow_slice(view.is_transposed ? &view.rows : &view.cols, cols);
    return tensor_of(&view, tensor->name, arena);
}
