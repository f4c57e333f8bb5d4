#include "src/calibrate/encode.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "quant/gptq.h"
#include "quant/int4.h"
#include "quant/layer_math.h"
#include "src/calibrate/goals.h"
#include "src/model/hyper_connections.h"
#include "src/model/products.h"

enum { READ_ROWS = 8, MOST_STRIP_COLS = 32 };

_Static_assert((size_t)GPTQ_SCRATCH <= LINEAR_SCRATCH, "a worker's scratch holds GPTQ's");

/* Consecutive rows of a linear, or all of a vector as one column. */
struct chunk {
    struct weight_encoder *encoder;
    const struct pass *pass;
    const struct tensor *source;
    uint64_t source_row; /* where the linear starts in it */
    struct work_record record;
    const struct encoding *encoding; /* NULL if it stays float */

    const struct transform *input;   /* of the columns */
    const float *scales;             /* of the rows before they are rotated, or NULL */
    const struct rotation *rotation; /* of the rows, or NULL */
    const float *divisors;           /* of the rows, or NULL */
    struct channel_map map;          /* the rows that those two apply to */
    float offset;                    /* of a norm's weight */

    uint64_t first_row;
    struct matrix values;
    uint8_t *bytes;    /* two for each value */
    size_t strip_cols; /* columns that are rotated together */
    size_t item_rows;  /* that are encoded together */
};

size_t encode_pool_values(size_t weights)
{
    return 3 * divide_up(weights, 2);
}

size_t transform_values(size_t width)
{
    return hessian_values(width) + 4 * width;
}

double encode_products(const struct linear_input *input, double tokens)
{
    double side = (double)segment_width(input->width, 0), rows = tokens;

    for (size_t i = 0; i < input->consumer_count; i++)
        rows += (double)input->consumers[i]->linear->rows;
    return (double)input->width * side * (rows / 2 + side / 6);
}

static int read_rows(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    const struct transform *input = chunk->input;
    size_t first = item * READ_ROWS, end = MIN(first + READ_ROWS, chunk->values.rows),
           cols = chunk->values.cols;

    if (reader_read_tile(&worker->reader, chunk->source,
                         chunk->source_row + chunk->first_row + first, 0,
                         rows_of(chunk->values, first, end - first), &worker->err))
        return -1;
    for (size_t i = first; i < end; i++) {
        float *row = row_of(chunk->values, i);
        basis_apply(&input->basis, row, cols, worker->scratch);
        if (input->divisors)
            multiply_each(row, row, input->divisors, cols);
    }
    return 0;
}

static int rotate_strip(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    size_t strips = divide_up(chunk->values.cols, chunk->strip_cols),
           first = item % strips * chunk->strip_cols;
    size_t cols = MIN(chunk->strip_cols, chunk->values.cols - first),
           width = chunk->rotation->width;
    struct matrix strip =
        cols_of(rows_of(chunk->values, item / strips * chunk->map.period + chunk->map.skip, width),
                first, cols);

    rotate_columns(chunk->rotation, strip, worker->scratch);
    return 0;
}

static void divide_row(const struct chunk *chunk, float *values, uint64_t row)
{
    if (chunk->divisors && makes_channel(chunk->map, row))
        scale_all(values, chunk->values.cols, 1 / chunk->divisors[channel_of(chunk->map, row)]);
}

struct segments {
    const struct team *team;
    struct gptq gptq;
};

static void round_segment(void *context, size_t segment)
{
    const struct segments *job = context;

    gptq_round_segment(&job->gptq, segment, team_worker(job->team)->scratch);
}

static void round_by_gptq(const struct team *team, struct gptq gptq)
{
    gptq_choose_scales(&gptq, team_worker(team)->scratch);
    parallel_for(team->size, segment_count(gptq.factor), round_segment,
                 &(struct segments){ team, gptq });
}

/* Each row has a scale by now, or one for each group. GPTQ may choose others. */
static void encode_rows(const struct chunk *chunk, struct worker *worker, struct matrix rows,
                        float *scales, uint8_t *codes)
{
    const struct encoding *encoding = chunk->encoding;
    size_t groups = group_count(encoding, rows.cols);

    if (chunk->input->hessian.values)
        round_by_gptq(&chunk->pass->team,
                      (struct gptq){ encoding, chunk->pass->gemm, rows, &chunk->input->hessian,
                                     chunk->input->packed_factor, scales, (int8_t *)codes });
    else
        for (size_t i = 0; i < rows.rows; i++)
            encode_row(worker->reader.kernels, encoding, codes + i * rows.cols, row_of(rows, i),
                       rows.cols, scales + i * groups);
    if (encoding->code == CODE_INT4)
        pack_int4_columns(codes, rows.rows * rows.cols);
}

static int store_rows(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    const struct policy *policy = chunk->encoder->policy;
    const struct kernels *kernels = worker->reader.kernels;
    const struct encoding *encoding = chunk->encoding;
    enum dtype dtype = chunk->record.dtype;
    size_t first = item * chunk->item_rows, first_row = chunk->first_row + first;
    struct matrix rows = rows_from(chunk->values, first, chunk->item_rows);
    uint8_t *out =
        dtype == DTYPE_F32 ? (uint8_t *)rows.values : chunk->bytes + 2 * first * rows.cols;
    float row_scales[GPTQ_ROWS] = { 0 };
    /* Codes leave half of the rows' bytes free. */
    float *scales = chunk->record.group ? (float *)(out + rows.rows * rows.cols) : row_scales;

    for (size_t i = 0; i < rows.rows; i++) {
        divide_row(chunk, row_of(rows, i), first_row + i);
        if (chunk->offset != 0)
            *row_of(rows, i) -= chunk->offset;
        float most = kernels->max_magnitude(row_of(rows, i), rows.cols);
        if (check_row(chunk->source, chunk->source_row + first_row + i, most,
                      dtype == DTYPE_F32 ? DTYPE_F32 : policy->dtype, &worker->err))
            return -1;
        if (encoding)
            find_row_scales(kernels, encoding, scales + i * group_count(encoding, rows.cols),
                            row_of(rows, i), NULL, rows.cols, most, scale_precision(policy));
    }
    if (encoding)
        encode_rows(chunk, worker, rows, scales, out);
    else if (is_half(dtype))
        narrow(kernels, dtype, out, rows.values, rows.rows * rows.cols);
    return work_writer_put(&chunk->encoder->work, &chunk->record, first_row, rows.rows, out,
                           encoding ? scales : NULL, &worker->err);
}

/* The count that the team finishes soonest. Each item reads all of the Hessian's factor, which
 * costs about as much as FACTOR_ROWS more rows. */
static size_t choose_item_rows(const struct chunk *chunk)
{
    enum { FACTOR_ROWS = 16 };
    bool has_factor = chunk->encoding && chunk->input->hessian.values;
    size_t segments = has_factor ? segment_count(&chunk->input->hessian) : 1;
    size_t best = 0, least = SIZE_MAX;

    for (size_t rows = GPTQ_ROWS; rows; rows -= TILE_COLS) {
        size_t items = divide_up(chunk->values.rows, rows) * segments;
        size_t time = divide_up(items, chunk->pass->team.size) * (rows + FACTOR_ROWS);
        best = time < least ? rows : best;
        least = MIN(least, time);
    }
    return best;
}

static int rotate_and_store(struct chunk *chunk, struct error *err)
{
    const struct team *team = &chunk->pass->team;
    const struct rotation *rotation = chunk->rotation;

    for (size_t i = 0; chunk->scales && i < chunk->values.rows; i++)
        scale_all(row_of(chunk->values, i), chunk->values.cols, chunk->scales[i]);
    if (rotation) {
        chunk->strip_cols = MIN(LINEAR_SCRATCH / 2 / rotation->width, (size_t)MOST_STRIP_COLS);
        size_t groups = chunk->values.rows / chunk->map.period;
        if (team_run(team, groups * divide_up(chunk->values.cols, chunk->strip_cols), rotate_strip,
                     chunk, err))
            return -1;
    }
    chunk->item_rows = choose_item_rows(chunk);
    return team_run(team, divide_up(chunk->values.rows, chunk->item_rows), store_rows, chunk, err);
}

/* Stays F32, for the stream to narrow. With `is_absorbed` it is taken to multiply by one. */
static int store_vector(struct chunk chunk, const struct pass *pass, const struct tensor *vector,
                        bool is_absorbed, struct error *err)
{
    assert(vector->cols <= pass->pool_size);
    chunk.source = vector;
    chunk.source_row = 0;
    chunk.encoding = NULL;
    chunk.record = (struct work_record){ DTYPE_F32, vector->cols, .cols = 1 };
    chunk.first_row = 0;
    chunk.values = matrix_of(pass->pool, vector->cols, 1);
    for (size_t i = 0; i < vector->cols; i++)
        pass->pool[i] = 1;
    struct module module = { .weight = vector, .offset = chunk.offset };
    if (!is_absorbed && read_norm(&team_worker(&pass->team)->reader, &module, pass->pool, err))
        return -1;
    if (work_writer_add(&chunk.encoder->work, vector->name, &chunk.record, err))
        return -1;
    return rotate_and_store(&chunk, err);
}

static int store_norm(struct weight_encoder *encoder, const struct pass *pass,
                      const struct linear_input *input, const struct transform *transform,
                      struct error *err)
{
    const struct module *norm = input->producer;
    struct chunk chunk = { encoder, pass, .divisors = transform->divisors, .map = input->map,
                           .offset = norm->offset };

    if (store_vector(chunk, pass, norm->weight, transform->basis.absorbed != NULL, err))
        return -1;
    chunk.offset = 0;
    return norm->bias ? store_vector(chunk, pass, norm->bias, false, err) : 0;
}

static struct chunk chunk_of(struct weight_encoder *encoder, const struct pass *pass,
                             const struct linear *linear, const struct transform *input,
                             enum dtype dtype)
{
    return (struct chunk){ .encoder = encoder,
                           .pass = pass,
                           .source = linear->tensor,
                           .source_row = linear->first_row,
                           .record = { dtype, linear->rows, .cols = linear->cols },
                           .input = input,
                           .map = { linear->rows, 0, linear->rows } };
}

/* The pool holds a block's linear whole. The embedding and the head, whose rows are not rotated,
 * are done in parts. */
static int store_linear(struct chunk chunk, const struct pass *pass, const char *name,
                        struct error *err)
{
    size_t rows = chunk.record.rows, cols = chunk.record.cols;
    size_t most_rows = MIN(rows, pass->pool_size / 3 * 2 / cols);

    assert(most_rows == rows || (most_rows && !chunk.rotation));
    chunk.bytes = (uint8_t *)(pass->pool + most_rows * cols);
    if (work_writer_add(&chunk.encoder->work, name, &chunk.record, err))
        return -1;
    for (; chunk.first_row < rows; chunk.first_row += most_rows) {
        chunk.values = matrix_of(pass->pool, MIN(rows - chunk.first_row, most_rows), cols);
        if (team_run(&pass->team, divide_up(chunk.values.rows, READ_ROWS), read_rows, &chunk,
                     err) ||
            rotate_and_store(&chunk, err))
            return -1;
    }
    return 0;
}

int encode_connection(struct weight_encoder *encoder, const struct pass *pass,
                      const struct block *connection, struct error *err)
{
    struct transform input = { .basis.rotation = rotation_of(encoder->rotations, SPACE_STREAM) };

    if (!connection->kind || !input.basis.rotation)
        return 0;
    const struct tensor *tensor = hyper_projection(connection);
    struct linear linear = { .tensor = tensor, .rows = tensor->rows, .cols = tensor->cols };
    return store_linear(chunk_of(encoder, pass, &linear, &input, DTYPE_F32), pass, tensor->name,
                        err);
}

/* How a scheme's weights are encoded here, or NULL: FP8 is left for the stream to round. */
static const struct encoding *encoding_of(const struct scheme *scheme)
{
    return scheme && code_traits[scheme->weights.code].is_integer ? &scheme->weights : NULL;
}

static int encode_linear(struct weight_encoder *encoder, const struct pass *pass,
                         const struct module *module, const struct transform *input,
                         enum space writes, struct error *err)
{
    /* A router may have to stay F32. */
    enum dtype dtype = module->linear->role == ROLE_ROUTER ? DTYPE_F32 : encoder->policy->dtype;
    struct chunk chunk = chunk_of(encoder, pass, module->linear, input, dtype);

    if (module->input)
        chunk.encoding = encoding_of(decide_at(encoder->policy, module, input->outcomes).scheme);
    if (chunk.encoding) {
        chunk.record.dtype = chunk.encoding->code == CODE_INT4 ? WORK_INT4 : DTYPE_I8;
        chunk.record.group = chunk.encoding->block.cols;
    }
    chunk.rotation = rotation_of(encoder->rotations, writes);
    if (writes == SPACE_STREAM)
        chunk.scales = encoder->rotations->stream_scales;
    if (module->output) {
        chunk.divisors = encoder->transforms[module->output->index].divisors;
        chunk.map = module->output->map;
    }
    if (store_linear(chunk, pass, weight_name_of(module->linear->name).text, err))
        return -1;
    if (!module->bias || (!chunk.rotation && !chunk.divisors))
        return 0;
    return store_vector(chunk, pass, module->bias, false, err);
}

static const struct transform no_transform;

int encode_block(struct weight_encoder *encoder, const struct pass *pass, const struct block *block,
                 struct error *err)
{
    for (size_t i = 0; i < block->kind->part_count; i++) {
        const struct module *module = &block->modules[i];
        const struct transform *input =
            module->input ? &encoder->transforms[module->input->index] : &no_transform;
        if (module->linear &&
            encode_linear(encoder, pass, module, input, module->part->writes, err))
            return -1;
    }
    return 0;
}

/* For a norm of the stream whose weight has moved into its consumers. What is left is `level`. */
static int store_level(struct weight_encoder *encoder, const struct pass *pass,
                       const struct module *norm, float level, struct error *err)
{
    float divisor = 1 / level;
    struct chunk chunk = { encoder, pass, .divisors = &divisor, .map = { 1, 0, 0 },
                           .offset = norm->offset }; /* one divisor for all */

    return store_vector(chunk, pass, norm->weight, true, err);
}

/* Either may be NULL. The head takes the weight of the model's final norm. */
static int encode_tables(struct weight_encoder *encoder, const struct pass *pass,
                         const struct linear *embedding, const struct linear *head,
                         const char *head_name, struct error *err)
{
    const struct model *model = encoder->model;
    enum dtype dtype = encoder->policy->dtype;
    const struct rotation *rotation = rotation_of(encoder->rotations, SPACE_STREAM);
    struct transform of_embedding = { .basis = { rotation, NULL } };
    struct transform of_head = { .basis = { rotation,
                                            allocate_floats(model->architecture.hidden) } };
    bool failed = read_norm(&team_worker(&pass->team)->reader, &model->final_norm,
                            of_head.basis.absorbed, err);

    if (!failed && embedding)
        failed = store_linear(chunk_of(encoder, pass, embedding, &of_embedding, dtype), pass,
                              embedding->tensor->name, err);
    if (!failed && head)
        failed = store_linear(chunk_of(encoder, pass, head, &of_head, dtype), pass,
                              weight_name_of(head_name).text, err);
    transform_free(&of_head);
    return failed ? -1 : 0;
}

int encode_ends(struct weight_encoder *encoder, const struct pass *pass, struct error *err)
{
    const struct model *model = encoder->model;

    if (!rotation_of(encoder->rotations, SPACE_STREAM))
        return 0;
    for (size_t i = 0; i < model->projectors.count; i++)
        if (encode_linear(encoder, pass, &model->projectors.items[i], &no_transform, SPACE_STREAM,
                          err))
            return -1;
    if (store_level(encoder, pass, &model->final_norm, 1, err))
        return -1;
    return encode_tables(encoder, pass, model->embedding.linear, model->head.linear,
                         model->head_name, err);
}

static int encode_joiner(struct weight_encoder *encoder, const struct pass *pass, float inverse_rms,
                         struct error *err)
{
    const struct model *model = encoder->model;
    const struct mtp *mtp = model->mtp;
    struct reader *reader = &team_worker(&pass->team)->reader;
    size_t hidden = model->architecture.hidden;
    float *absorbed = allocate_floats(3 * hidden), *of_states = absorbed + hidden,
          *of_model = of_states + hidden;
    struct transform input = { .basis = { rotation_of(encoder->rotations, SPACE_STREAM),
                                          absorbed } };
    bool failed = read_norm(reader, &mtp->embedding_norm, absorbed, err) ||
                  read_norm(reader, &mtp->hidden_norm, of_states, err) ||
                  read_norm(reader, &model->final_norm, of_model, err);

    for (size_t i = 0; i < hidden && inverse_rms != 0 && !failed; i++)
        of_states[i] *= of_model[i] * inverse_rms;
    failed = failed || encode_linear(encoder, pass, &mtp->joiner, &input, SPACE_STREAM, err);
    transform_free(&input);
    return failed ? -1 : 0;
}

int encode_mtp_ends(struct weight_encoder *encoder, const struct pass *pass, float inverse_rms,
                    float level, struct error *err)
{
    const struct mtp *mtp = encoder->model->mtp;
    const struct linear *head = mtp->head.linear;

    if (encode_joiner(encoder, pass, inverse_rms, err) ||
        store_level(encoder, pass, &mtp->embedding_norm, 1, err) ||
        store_level(encoder, pass, &mtp->hidden_norm, 1, err) ||
        (mtp->final_norm.weight && store_level(encoder, pass, &mtp->final_norm, level, err)))
        return -1;
    return encode_tables(encoder, pass, mtp->embedding.linear, head, head ? head->name : NULL, err);
}

/* Gives the input a Hessian, if any of its consumers may be encoded. */
static void open_hessian(struct hessian *hessian, const struct policy *policy,
                         const struct linear_input *input)
{
    bool is_needed = false, is_ordered = false;

    for (size_t i = 0; i < input->consumer_count; i++) {
        const struct encoding *encoding =
            encoding_of(intended_scheme(policy, input->consumers[i]->linear->name));
        if (!encoding)
            continue;
        is_needed = true;
        is_ordered |= encoding->code == CODE_INT4 || encoding->is_sparse;
        hessian->group = MAX(hessian->group, encoding->block.cols);
    }
    hessian->width = input->width;
    if (is_needed)
        hessian->values = allocate_floats(hessian_values(input->width));
    if (is_ordered) {
        hessian->order = allocate(input->width, sizeof *hessian->order);
        hessian->pivots = allocate_floats(input->width);
    }
}

void encoder_add_activations(struct weight_encoder *encoder, const struct pass *pass,
                             const struct linear_input *input, struct matrix x)
{
    struct hessian *hessian = &encoder->transforms[input->index].hessian;

    if (!hessian->width)
        open_hessian(hessian, encoder->policy, input);
    if (!hessian->values)
        return;
    if (!hessian->tokens)
        team_touch(&pass->team, hessian->values, hessian_values(input->width));
    hessian_add(hessian, x, pass->gemm, pass->team.size);
}

/* Drops the Hessian where it would do no good. */
static void factor(struct weight_encoder *encoder, const struct pass *pass,
                   const struct linear_input *input, bool is_searched)
{
    const struct team *team = &pass->team;
    struct transform *transform = &encoder->transforms[input->index];
    struct hessian *hessian = &transform->hessian;
    bool is_wanted = hessian->values && transform->divisors && is_searched;

    if (is_wanted &&
        hessian_factor(hessian, transform->divisors, team->size, team_worker(team)->scratch)) {
        if (!encoder->packs_factors)
            return;
        transform->packed_factor = allocate_floats(gptq_packed_values(input->width, pass->gemm));
        gptq_pack_factor(transform->packed_factor, hessian, pass->gemm, team->size);
        return;
    }
    if (is_wanted)
        report_warning(encoder->reporter,
                       "%s: its inputs are too alike for GPTQ at any damping, so the layers that "
                       "read them are only rounded; more varied --calib text may help",
                       input->name);
    free(hessian->values);
    hessian->values = NULL;
}

int encoder_settle_input(struct weight_encoder *encoder, const struct pass *pass,
                         const struct linear_input *input, const struct search_result *found,
                         struct error *err)
{
    struct transform *transform = &encoder->transforms[input->index];

    memcpy(transform->outcomes, found->summary.smoothed, sizeof transform->outcomes);
    enum goal goal = goal_at(encoder->policy, input, transform->outcomes);
    if (goal != GOAL_NONE) {
        transform->divisors = allocate_floats(input->width);
        memcpy(transform->divisors, row_of(found->divisors, goal), input->width * sizeof(float));
    }
    factor(encoder, pass, input, found->is_searched);
    if (basis_open(&transform->basis, encoder->rotations, input, &team_worker(&pass->team)->reader,
                   err))
        return -1;
    return is_normed(input) ? store_norm(encoder, pass, input, transform, err) : 0;
}

void transform_free(struct transform *transform)
{
    basis_close(&transform->basis);
    free(transform->hessian.values);
    free(transform->hessian.order);
    free(transform->hessian.pivots);
    free(transform->packed_factor);
    free(transform->divisors);
    *transform = (struct transform){ 0 };
}
