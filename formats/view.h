/* Views: logical tensors that are another one transposed, or some of its rows or columns.
 *
 * A slab is the matrix of a tensor's last two axes. A view of a view reads the first one's base
 * directly, and one that undoes another is an ordinary tensor again. A view has its base's name,
 * dtype and stored tensors, and keeps its own copy of the base in the arena. */
#pragma once

#include "formats/tensor.h"

/* The indices first, first + step, ... */
struct slice {
    uint64_t first, count, step;
};

/* The rows and columns that it takes from each of the base's slabs, before any transposing. */
struct view {
    struct tensor base;
    uint64_t base_slab_rows;
    struct slice rows, cols;
    bool is_transposed;
};

static inline uint64_t view_slab_rows(const struct view *view)
{
    return view->is_transposed ? view->cols.count : view->rows.count;
}

static inline bool is_transposed_view(const struct tensor *tensor)
{
    return tensor->storage == STORAGE_VIEW && tensor->view->is_transposed;
}

/* Each takes a tensor of rank 2 or more, and a slice that is not empty and lies in a slab. */
struct tensor view_transposed(const struct tensor *tensor, struct arena *arena);
struct tensor view_rows(const struct tensor *tensor, struct slice rows, struct arena *arena);
struct tensor view_columns(const struct tensor *tensor, struct slice cols, struct arena *arena);
