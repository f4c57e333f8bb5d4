#include "formats/dialects/packed.h"

#include <inttypes.h>
#include <string.h>

#include "formats/download.h"

enum { BATCH = 4096 };

int make_packed(struct pairing *pairing, struct tensor *tensor, const struct packing *packing,
                const char *stem, uint64_t rows, uint64_t cols)
{
    if (!rows || !cols)
        return unsupported_tensor(pairing, tensor->data, "is quantized but empty");
    const struct stored_tensor *twin = shards_find(pairing->shards, stem, ".weight");
    if (twin && twin != tensor->data)
        return unsupported_tensor(pairing, tensor->data, "is also stored unpacked");
    tensor->name = arena_printf(pairing->arena, "%s.weight", stem);
    tensor->shape = SHAPE(pairing->arena, rows, cols);
    tensor->rows = rows;
    tensor->cols = cols;
    tensor->storage = STORAGE_PACKED;
    tensor->packing = packing;
    tensor->code = packing->bits == 4 && packing->reading != READ_E2M1 ? CODE_INT4 : CODE_FLOAT;
    return 0;
}

void set_groups(struct tensor *tensor, uint64_t width)
{
    uint64_t slab_rows = tensor->shape.dims[tensor->shape.rank - 2];

    tensor->grid = (struct scale_grid){
        slab_rows, { 1, MIN(width, tensor->cols) }, slab_rows, divide_up(tensor->cols, width)
    };
}

const struct stored_tensor *need_part(struct pairing *pairing, const struct tensor *tensor,
                                      const char *stem, const char *suffix)
{
    const struct stored_tensor *part = take_part(pairing, stem, suffix);

    if (!part)
        error_add(pairing->err, BLAME_INPUT,
                  "%s: tensor %s cannot be decoded without %s%s; give the whole model folder, and "
                  "check that its config.json is the one that came with the weights",
                  tensor->data->file->path, tensor->data->name, stem, suffix);
    return part;
}

int check_part_shape(const struct pairing *pairing, const struct tensor *tensor,
                     const struct stored_tensor *part, struct shape wanted)
{
    if (shape_equal(part->shape, wanted))
        return 0;
    return refuse(pairing->err,
                  "%s: %s has shape %s, but %s, of shape %s, needs %s; correct the bits and the "
                  "group size in the config, or if those are right, " DECODE_REMEDY,
                  part->file->path, part->name, shape_text(part->shape).text, tensor->name,
                  shape_text(tensor->shape).text, shape_text(wanted).text);
}

/* Returns whether any column is in another group than its place gives it; or -1. */
static int check_group_index(const struct tensor *tensor, const struct stored_tensor *index,
                             struct error *err)
{
    uint64_t width = tensor->grid.block.cols;
    int32_t groups[BATCH];
    bool is_reordered = false;

    for (uint64_t col = 0; col < tensor->cols; col++) {
        if (col % BATCH == 0 &&
            input_read(index->file, index->offset + col * sizeof *groups, groups,
                       MIN(tensor->cols - col, (uint64_t)BATCH) * sizeof *groups, err))
            return -1;
        int32_t group = groups[col % BATCH];
        if (group < 0 || (uint64_t)group >= tensor->grid.cols)
            return refuse(err,
                          "%s: %s holds %" PRId32 " at element %" PRIu64 ", but there are %" PRIu64
                          " groups" DAMAGE_REMEDY,
                          index->file->path, index->name, group, col, tensor->grid.cols);
        is_reordered |= col < group * width || col >= group * width + width;
    }
    return is_reordered;
}

int take_group_index(struct pairing *pairing, struct tensor *tensor,
                     const struct stored_tensor *index)
{
    if (index->dtype != DTYPE_I32)
        return unsupported_tensor(pairing, index, "is a group index of another dtype than I32");
    if (check_part_shape(pairing, tensor, index, (struct shape){ 1, &tensor->cols }))
        return -1;
    int is_reordered = check_group_index(tensor, index, pairing->err);

    if (is_reordered <= 0)
        return is_reordered;
    if (tensor->grid.cols > MAX_ROW_GROUPS)
        return refuse(pairing->err, "%s: %s is over the limit of %d groups; " DECODE_REMEDY,
                      index->file->path, index->name, MAX_ROW_GROUPS);
    tensor->group_index = index;
    tensor->code = CODE_FLOAT;
    return 0;
}

int is_all_zeros(const struct stored_tensor *stored, struct error *err)
{
    static const uint8_t zeros[BATCH];
    uint8_t bytes[BATCH];

    for (uint64_t at = 0; at < stored->size; at += BATCH) {
        size_t size = MIN(stored->size - at, (uint64_t)BATCH);
        if (input_read(stored->file, stored->offset + at, bytes, size, err))
            return -1;
        if (memcmp(bytes, zeros, size) != 0)
            return false;
    }
    return true;
}
