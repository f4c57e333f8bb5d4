/* The plan: every output file as a sequence of pieces, each with the recipe for its bytes.
 * It is a function of the source's headers, the options and the statistics, and reads no tensors.
 */
#pragma once

#include "formats/side_files.h"
#include "quant/encoding.h"
#include "src/calibrate/statistics.h"

#include "src/policy/policy.h"

enum recipe {
    RECIPE_BYTES, /* `bytes` */
    RECIPE_ZEROS,
    RECIPE_COPY_FILE,    /* all of `file` */
    RECIPE_COPY,         /* the stored bytes of `tensor` from `first_row` on */
    RECIPE_CAST,         /* its values in `dtype` */
    RECIPE_QUANTIZE,     /* its codes in `encoding` */
    RECIPE_GROUP_SCALES, /* their scales, if the encoding has groups */
    RECIPE_SCALE_BIASES, /* W4A8's, for each of several equal shares of a row */
    RECIPE_JOIN,         /* the parts of `join` */
    /* Codes with one scale a row leave it in a slot. By-products come from those slots, so they
     * lie last in their file. */
    RECIPE_ROW_SCALES,
    RECIPE_ROW_SCALE_BIAS,
    RECIPE_OUTPUT_SCALES, /* each times the input's scale; I64 holds the bits of an F32 */
    RECIPE_INTEGER_BIAS,  /* `tensor`, if any, in units of those; less what the input's zero point
                             adds */
};

static inline bool is_by_product(enum recipe recipe)
{
    return recipe >= RECIPE_ROW_SCALES;
}

static inline bool encodes_rows(enum recipe recipe)
{
    return recipe == RECIPE_QUANTIZE || recipe == RECIPE_GROUP_SCALES ||
           recipe == RECIPE_SCALE_BIASES;
}

/* F32 values in a file, one for each channel of a linear input. */
struct divisors {
    const struct input_file *file; /* NULL if there are none */
    uint64_t offset, count;
};

/* How smoothing changes a tensor. Each element of a vector counts as a row. */
struct fold {
    struct divisors columns; /* multiply them, to make up for the input having been divided */
    struct divisors rows;    /* divide them, through `map` */
    struct channel_map map;
    float offset; /* of a norm, which multiplies by this plus its weight */
};

struct planned_linear {
    const struct linear *linear;
    const struct scheme *scheme;
    enum reason reason;
    struct affine input_grid;
    struct fold fold;
};

/* Turns a row of codes, a byte each, into the bytes that a format stores, padding and all. If the
 * piece pairs rows, a second one follows. */
typedef void pack_function(uint8_t *codes, size_t count);

struct piece {
    const char *name; /* NULL unless it is a tensor */
    struct shape shape;
    enum dtype dtype;
    enum recipe recipe;
    const void *bytes;
    const struct input_file *file;
    const struct tensor *tensor;
    uint64_t first_row;
    const struct join *join;
    const struct input_file *origin; /* the source's shard that the tensor belongs to */

    const struct fold *fold; /* or NULL */
    const struct affine *input_grid;
    const struct encoding *encoding;
    pack_function *pack; /* NULL leaves each code a byte */
    bool pairs_rows;     /* each of its rows holds two of the tensor's */
    bool is_read_again;  /* by the next pieces, so the source stays in the page cache */
    bool is_companion;   /* of the weight before it, whose file and slots it shares */
    bool sums_codes;     /* for an integer bias, or a scale_bias */
    bool keeps_codes;    /* those of `tensor`, where they are fit for it */

    /* Set by the layout. */
    uint64_t offset, size;
    uint64_t first_slot;
};

/* Matrices of one shape, `per_slab` at a time: one below the other, or with their rows alternating.
 * Only slabs that are then transposed can alternate or hold codes. */
struct join {
    const struct piece *parts; /* cast or quantized, with no shape or place of their own */
    size_t count, per_slab;
    uint64_t rows, cols; /* of a part */
    bool is_transposed, is_interleaved;
};

static inline uint64_t rows_packed_in(const struct piece *piece)
{
    return piece->pairs_rows ? 2 : 1;
}

/* One for each row that it quantizes with one scale. */
static inline uint64_t row_slots_of(const struct piece *piece)
{
    if (piece->recipe == RECIPE_JOIN)
        return piece->encoding ? piece->join->count * piece->join->rows : 0;
    if (piece->recipe != RECIPE_QUANTIZE || piece->encoding->block.cols)
        return 0;
    return piece->shape.dims[0] * rows_packed_in(piece);
}

struct planned_file {
    const char *name;
    uint64_t size;
    struct piece *pieces; /* in file order, with no gaps */
    size_t piece_count;
    uint64_t by_product_offset; /* `size` if it has none */
    uint64_t slot_count;
};

struct plan {
    struct arena arena;
    const struct checkpoint *source;
    const struct plan_options *options;
    const struct statistics *statistics; /* or NULL */
    const struct checkpoint *encoded;    /* by --method best, or NULL */
    struct policy *policy;
    bool awaits_statistics, unties_head;
    const char *shard_stem;
    enum dtype dtype;
    struct planned_linear *linears; /* one for each of the policy's */
    size_t linear_count;
    struct table vector_folds;        /* by tensor name */
    ARRAY(struct piece) tensors;      /* in the source's order, until the layout deals them out */
    ARRAY(struct planned_file) files; /* in the order of publishing: shards first, config last */
    size_t shard_count, tensor_count;
    uint64_t tensor_bytes;
    uint64_t widest_row; /* of those quantized, folded or joined, in values */
};

/* Deals plan->tensors out to shards, and empties it. */
int plan_add_shards(struct plan *plan, bool numbers_lone_shard, struct reporter *reporter,
                    struct error *err);
void plan_add_index(struct plan *plan);
void plan_add_copy(struct plan *plan, const struct side_file *side);

/* `text` lives in the plan's arena. */
void plan_add_text(struct plan *plan, const char *name, const char *text);

void plan_free(struct plan *plan);

/* As on the command line; NULL for FORMAT_NONE. */
const char *format_name(enum format format);

/* For a piece that reads the source: has it read the tensor `name` that calibration encoded
 * instead, if there is one. */
void plan_choose_values(const struct plan *plan, struct piece *piece, const char *name);

/* Of all files, and of the shards alone. */
uint64_t plan_bytes(const struct plan *plan);
uint64_t plan_shard_bytes(const struct plan *plan);

/* NULL if there is no such linear. */
static inline struct planned_linear *plan_linear(const struct plan *plan, const char *name)
{
    const struct linear_set *set = &plan->policy->linears;
    const struct linear *linear = table_get(&set->by_name, name);

    return linear ? &plan->linears[linear - set->all.items] : NULL;
}

/* NULL if smoothing leaves the linear as it is. */
static inline const struct fold *fold_of(const struct planned_linear *planned)
{
    return planned->fold.columns.file || planned->fold.rows.file ? &planned->fold : NULL;
}

/* For each goal: what the plan's method makes of one of the model's inputs. */
static inline const struct outcome *outcomes_at(const struct plan *plan, size_t input)
{
    const struct input_summary *summary = &plan->statistics->summaries[input];

    return plan->options->method == METHOD_RTN ? summary->plain : summary->smoothed;
}

static inline enum precision precision_of(const struct plan *plan)
{
    return scale_precision(plan->policy);
}
