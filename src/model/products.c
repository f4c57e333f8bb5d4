/* The input is packed once. Each tile decodes and packs its rows of the weights, a few at a time so
 * that they stay in the cache, and multiplies. */
#include "src/model/products.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"

enum { NORM_TOKENS = 16 };

/* A worker's scratch has a piece of decoded weights, and then the packed ones. */
enum { PIECE_VALUES = 256 * 1024, PACKED_WORDS = LINEAR_SCRATCH - PIECE_VALUES };

/* Decoding a tile's weights costs about as much as multiplying so many more tokens would, and
 * fetching its input as much as so many more rows. */
enum { MOST_TILE_ROWS = 256, DECODING_TOKENS = 48, FETCHING_ROWS = 12 };

/* Of the weights, and of the input. The result's bits do not depend on it. */
struct tile_shape {
    size_t rows, tokens;
};

struct product {
    struct gemm gemm;
    struct matrix x;
    struct packed packed;
    const struct projection *projections; /* that take x alike */
    size_t count;
    struct disturbance disturbance;
    struct tile_shape tile;
    unsigned experts_ahead;
};

struct normalization {
    const struct module *norm;
    float epsilon;
    struct matrix x, out;
};

/* An expert takes about as long to read as to run. Each tile asks for its counterpart in the next
 * expert: a request for all of that at once would block while the disk's queue is full. */
static void read_ahead(const struct module *module, unsigned experts, size_t first_row, size_t rows)
{
    for (unsigned i = 0; i < experts && module; i++)
        module = module->next;
    if (module)
        advise_rows(module->weight, module->linear->first_row + first_row, rows,
                    POSIX_FADV_WILLNEED);
}

static size_t count_row_tiles(const struct product *product, size_t rows)
{
    size_t count = 0;

    for (size_t i = 0; i < product->count; i++)
        count += divide_up(product->projections[i].out.cols, rows);
    return count;
}

/* The one that so many threads finish soonest. */
static struct tile_shape choose_tile(const struct product *product, unsigned threads)
{
    struct tile_shape best = { 0 };
    size_t least = SIZE_MAX, all = product->x.rows;

    for (size_t rows = MOST_TILE_ROWS; rows; rows -= TILE_COLS) {
        size_t across = count_row_tiles(product, rows);
        for (size_t parts = 1; parts == 1 || parts * across <= 4 * (size_t)threads; parts++) {
            size_t tokens = round_up(divide_up(all, parts), STRIP_ROWS);
            size_t time = divide_up(across * divide_up(all, tokens), threads) *
                          (rows + FETCHING_ROWS) * (tokens + DECODING_TOKENS);
            if (time < least)
                best = (struct tile_shape){ rows, tokens };
            least = MIN(least, time);
        }
    }
    return best;
}

/* Packs the tile of a linear's weights that is given by its place and its size. */
static int pack_weights(struct gemm gemm, struct worker *worker, const struct linear *linear,
                        struct tile tile, struct packed out)
{
    size_t rows = is_stored_by_columns(linear->tensor) ? MOST_TILE_ROWS : PANEL_COLS;
    size_t cols = PIECE_VALUES / rows;

    for (size_t row = 0; row < tile.rows; row += rows)
        for (size_t col = 0; col < tile.cols; col += cols) {
            struct matrix piece =
                matrix_of(worker->scratch, MIN(tile.rows - row, rows), MIN(tile.cols - col, cols));
            if (reader_read_tile(&worker->reader, linear->tensor,
                                 linear->first_row + tile.row + row, tile.col + col, piece,
                                 &worker->err))
                return -1;
            pack_right(gemm, packed_from(out, row), col, transposed(piece));
        }
    return 0;
}

/* out = x times as many rows of the weights as it has columns, in parts as deep as fit. */
static int multiply_rows(struct gemm gemm, struct worker *worker, const struct linear *linear,
                         size_t first_row, struct packed x, struct matrix out)
{
    size_t blocks = PACKED_WORDS / round_up(out.cols, PANEL_COLS) / BLOCK_DEPTH;
    size_t most = blocks * BLOCK_DEPTH * values_per_word(gemm);

    for (size_t col = 0; col < linear->cols; col += most) {
        struct tile tile = { first_row, col, out.cols, MIN(linear->cols - col, most) };
        struct packed weights = { worker->scratch + PIECE_VALUES, packed_depth(gemm, tile.cols) };
        struct packed part = { x.words + packed_depth(gemm, col) * STRIP_ROWS, x.depth };

        if (pack_weights(gemm, worker, linear, tile, weights))
            return -1;
        multiply_packed(gemm, out, col ? GEMM_ADD : GEMM_SET, part, weights);
    }
    return 0;
}

static int add_biases(struct worker *worker, const struct tensor *bias, size_t first,
                      struct matrix out)
{
    if (reader_read_at(&worker->reader, bias, first, worker->scratch, out.cols, &worker->err))
        return -1;
    for (size_t token = 0; token < out.rows; token++)
        add_scaled(row_of(out, token), worker->scratch, out.cols, 1);
    return 0;
}

static int multiply_tile(void *context, struct worker *worker, size_t item)
{
    const struct product *product = context;
    const struct projection *projection = product->projections;
    struct tile_shape tile = product->tile;
    size_t parts = divide_up(product->x.rows, tile.tokens), across = item / parts;

    while (across >= divide_up(projection->out.cols, tile.rows))
        across -= divide_up(projection++->out.cols, tile.rows);
    const struct module *module = projection->module;
    size_t first_row = across * tile.rows, first_token = item % parts * tile.tokens;
    struct matrix out =
        cols_from(rows_from(projection->out, first_token, tile.tokens), first_row, tile.rows);

    if (module->next && !first_token)
        read_ahead(module, product->experts_ahead, first_row, out.cols);
    if (multiply_rows(product->gemm, worker, module->linear, first_row,
                      packed_from(product->packed, first_token), out))
        return -1;
    return module->bias ? add_biases(worker, module->bias, first_row, out) : 0;
}

/* Rounds or disturbs a copy of some rows of the input. */
static struct matrix alter_tokens(const struct product *product, struct matrix x, size_t first,
                                  float *scratch)
{
    const struct input_rounding *rounding = product->projections->module->rounding;
    struct disturbance disturbance = product->disturbance;
    struct matrix out = matrix_of(scratch, x.rows, x.cols);

    for (size_t row = 0; row < x.rows; row++) {
        memcpy(row_of(out, row), row_of(x, row), x.cols * sizeof(float));
        if (rounding->encoding.code != CODE_FLOAT)
            round_input(rounding, row_of(out, row), x.cols);
    }
    for (size_t i = 0; i < disturbance.noise.rows; i++)
        if (disturbance.rows[i] >= first && disturbance.rows[i] < first + x.rows)
            add_scaled(row_of(out, disturbance.rows[i] - first), row_of(disturbance.noise, i),
                       x.cols, 1);
    return out;
}

static int pack_tokens(void *context, struct worker *worker, size_t item)
{
    const struct product *product = context;
    size_t first = item * STRIP_ROWS;
    struct matrix x = rows_from(product->x, first, STRIP_ROWS);

    if (product->projections->module->rounding->encoding.code != CODE_FLOAT ||
        product->disturbance.noise.rows)
        x = alter_tokens(product, x, first, worker->scratch);
    pack_left(product->gemm, packed_from(product->packed, first), 0, as_is(x));
    return 0;
}

/* How many of the projections get the same input as the first. */
static size_t count_alike(const struct pass *pass, const struct projection *projections,
                          size_t count)
{
    const struct module *first = projections->module;
    size_t alike = 1;

    while (alike < count && same_rounding(projections[alike].module->rounding, first->rounding) &&
           (!pass->disturb || projections[alike].module->group == first->group))
        alike++;
    return alike;
}

static int project_alike(struct pass *pass, struct matrix x, const struct projection *projections,
                         size_t count, struct error *err)
{
    const struct team *team = &pass->team;
    const struct module *module = projections->module;
    /* A small error in a router's logits would send a token to another expert. */
    struct gemm gemm = module->linear->role == ROLE_ROUTER ? gemm_for(PRECISION_F32) : pass->gemm;
    struct matrix room = pass_take(pass, packed_rows(x.rows), packed_depth(gemm, x.cols));
    struct product product = { gemm,        x,     { room.values, room.cols },
                               projections, count, .experts_ahead = pass->experts_ahead };

    if (pass->disturb && module->group)
        product.disturbance = pass->disturb(pass->observer, pass, module, x);
    product.tile = choose_tile(&product, team->size);
    size_t tiles =
        count_row_tiles(&product, product.tile.rows) * divide_up(x.rows, product.tile.tokens);
    bool failed = team_run(team, divide_up(x.rows, STRIP_ROWS), pack_tokens, &product, err) ||
                  team_run(team, tiles, multiply_tile, &product, err);

    free(product.disturbance.noise.values);
    pass_drop(pass, room);
    return failed ? -1 : 0;
}

int project(struct pass *pass, struct matrix x, const struct projection *projections, size_t count,
            struct error *err)
{
    for (size_t first = 0, alike; first < count; first += alike) {
        alike = count_alike(pass, projections + first, count - first);
        if (project_alike(pass, x, projections + first, alike, err))
            return -1;
    }
    return 0;
}

int project_to_stream(struct pass *pass, const struct module *module, struct matrix x,
                      struct matrix out, struct error *err)
{
    pass_record(pass, (struct activations){ module->input, x, .out = out });
    return project_one(pass, module, x, out, err);
}

int read_norm(struct reader *reader, const struct module *norm, float *factors, struct error *err)
{
    if (reader_read_at(reader, norm->weight, 0, factors, norm->weight->cols, err))
        return -1;
    for (size_t i = 0; norm->offset != 0 && i < norm->weight->cols; i++)
        factors[i] += norm->offset;
    return 0;
}

static int normalize_tokens(void *context, struct worker *worker, size_t item)
{
    const struct normalization *job = context;
    const struct module *norm = job->norm;
    size_t width = norm->weight->cols, end = MIN((item + 1) * NORM_TOKENS, job->x.rows);
    float *weight = worker->scratch, *bias = weight + width;

    if (read_norm(&worker->reader, norm, weight, &worker->err) ||
        (norm->bias && reader_read_at(&worker->reader, norm->bias, 0, bias, width, &worker->err)))
        return -1;
    for (size_t token = item * NORM_TOKENS; token < end; token++)
        for (size_t at = 0; at < job->x.cols; at += width) {
            float *out = row_of(job->out, token) + at;
            rms_norm(out, row_of(job->x, token) + at, weight, width, job->epsilon);
            if (norm->bias)
                add_scaled(out, bias, width, 1);
        }
    return 0;
}

int apply_norm(struct pass *pass, const struct module *norm, double epsilon, struct matrix x,
               struct matrix out, struct error *err)
{
    struct normalization job = { norm, (float)epsilon, x, out };

    if (norm->output)
        pass_record(pass, (struct activations){ norm->output, out, x, .epsilon = epsilon });
    return team_run(&pass->team, divide_up(x.rows, NORM_TOKENS), normalize_tokens, &job, err);
}
