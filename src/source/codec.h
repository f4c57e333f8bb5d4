/* A codec knows one kind of storage: where a tile's bytes lie, and what they mean. No other code
 * may assume that a code is a byte, or that a row is contiguous. */
#pragma once

#include "base/mapping.h"
#include "formats/tensor.h"
#include "quant/kernels.h"

/* A rectangle of a tensor, which is never empty. */
struct tile {
    uint64_t row, col, rows, cols;
};

/* The stored tensors that a codec views side by side. The extra one is a tensor's scale_divisor,
 * scale_factor or group_index. */
enum tensor_part { PART_DATA, PART_SCALE, PART_ZERO_POINT, PART_EXTRA, PART_COUNT };

/* The most bytes in one view of the data, and of each other part. */
#define DATA_SPAN (2 * MIB)
#define SCALE_SPAN (128 * KIB)

/* From the start of a stored tensor. */
struct byte_range {
    const struct stored_tensor *stored; /* NULL if there is no such part */
    uint64_t begin, end;
};

/* A row of a transposed view takes a little of every row of its slab, so those who read it row by
 * row keep many rows here. It has room for a window of 16-bit values. */
#define PANEL_BYTES (4 * MIB + 512 * KIB)

struct panel {
    uint8_t *bytes;        /* PANEL_BYTES that the reader's owner lends, or NULL */
    uint64_t expected_end; /* of the rows that are about to be read */
    const struct tensor *tensor;
    uint64_t first, end; /* the rows that it holds */
    bool unpacks;
};

/* Some rows of a tensor with transposed codes, put in row order but not decoded. A reader has
 * them in place of most of its view of the data, and only while it reads such tensors. */
#define BAND_BYTES (MIB + 512 * KIB)
#define BAND_DATA_SPAN (DATA_SPAN - BAND_BYTES)

enum { CACHE_LINE = 64 };

struct band {
    uint8_t *bytes;
    const struct tensor *tensor;
    struct tile tile;
};

struct decoding {
    const struct tensor *tensor;
    struct tile tile;
    void *out;
    bool unpacks;  /* `out` takes elements as reader_unpack() gives them, and not F32 values */
    size_t stride; /* elements from one row of `out` to the next */
    const struct kernels *kernels;
    struct mapping *views; /* one for each part */
    uint64_t data_end;     /* of the range that this read and the next ones need */
    struct panel *panel;
    struct band *band;
    struct error *err;
};

/* All but `locate` run under mapping_guard(), so they must hold nothing that needs releasing. */
struct codec {
    /* Sets the range of each part that it has, so as to cover all that the tile needs. */
    void (*locate)(const struct tensor *tensor, struct tile tile, struct byte_range *ranges);

    int (*read)(const struct decoding *job);

    /* A struct affine for each scale of one whole row. NULL unless it has codes that we write. */
    int (*read_grids)(const struct decoding *job);
};

extern const struct codec plain_codec, byte_codec, packed_codec, view_codec;

/* For each `enum code_reading`, the INT8 or the E5M2 that a nibble stands for. */
extern const uint8_t nibble_values[][16];

/* A faster codec for the views that it fits. */
extern const struct codec transposed_mxfp4_codec;
bool is_transposed_mxfp4(const struct tensor *tensor);

const struct codec *codec_of(const struct tensor *tensor);

/* Any rows of a view may need all of their slab. So advice on some of its elements is for a like
 * share of the slab after theirs, or if it is to drop pages, of the slab before. Returns the base,
 * and sets `first` and `count` to those elements of it. */
const struct tensor *view_advice(const struct tensor *tensor, uint64_t *first, uint64_t *count,
                                 int advice);

/* Bytes of a part, valid until the next view of it. NULL on failure. */
static inline const uint8_t *view_part(const struct decoding *job, enum tensor_part part,
                                       const struct stored_tensor *stored, uint64_t begin,
                                       size_t size)
{
    uint64_t end = part == PART_DATA ? MIN(job->data_end, stored->size) : stored->size;

    return mapping_view(&job->views[part], stored->file, stored->offset + begin, size,
                        stored->offset + end, job->err);
}

/* The same, counted in elements. */
static inline const uint8_t *view_numbers(const struct decoding *job, enum tensor_part part,
                                          const struct stored_tensor *stored, uint64_t first,
                                          size_t count)
{
    size_t width = dtype_bytes(stored->dtype);
    return view_part(job, part, stored, first * width, count * width);
}

static inline struct byte_range range_in(const struct stored_tensor *stored, uint64_t first,
                                         uint64_t last)
{
    uint64_t width = dtype_bytes(stored->dtype);
    return (struct byte_range){ stored, first * width, (last + 1) * width };
}
