/* Tensors that are not quantized, stored row by row. */
#include <string.h>

#include "src/source/codec.h"
#include "src/source/numbers.h"

static void locate(const struct tensor *tensor, struct tile tile, struct byte_range *ranges)
{
    uint64_t width = dtype_bytes(tensor->data->dtype), first = tile.row * tensor->cols + tile.col;
    uint64_t end = first + (tile.rows - 1) * tensor->cols + tile.cols;

    ranges[PART_DATA] = (struct byte_range){ tensor->data, first * width, end * width };
}

static int read_tile(const struct decoding *job)
{
    const struct stored_tensor *data = job->tensor->data;
    size_t width = dtype_bytes(data->dtype), most = DATA_SPAN / width;
    struct tile tile = job->tile;

    /* Whole rows with no gaps between them are read as one, however short they are. */
    if (tile.cols == job->tensor->cols && tile.cols == job->stride) {
        tile.cols *= tile.rows;
        tile.rows = 1;
    }
    for (uint64_t row = 0; row < tile.rows; row++) {
        for (uint64_t col = 0; col < tile.cols; col += most) {
            uint64_t from = (tile.row + row) * job->tensor->cols + tile.col + col;
            size_t to = row * job->stride + col, n = MIN(tile.cols - col, most);
            const uint8_t *bytes = view_part(job, PART_DATA, data, from * width, n * width);
            if (!bytes)
                return -1;
            if (!job->unpacks)
                widen(job->kernels, data->dtype, (float *)job->out + to, bytes, n);
            else
                memcpy((uint8_t *)job->out + to * width, bytes, n * width);
        }
    }
    return 0;
}

const struct codec plain_codec = { locate, .read = read_tile };
