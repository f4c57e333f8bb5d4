/* A product is computed as out^T = W x^T. Every tile of W meets all of x, which BLAS packs each
 * time; from x^T that is a plain copy, and far quicker. */
#include "src/model/products.h"

#include <fcntl.h>
#include <string.h>

#include "quant/layer_math.h"

enum { NORM_TOKENS = 64 };

/* With few tokens, moving the weights costs as much as multiplying them, so the tile is cut to
 * stay in the cache. */
enum { FEW_TOKENS = 256, SHALLOW_DEPTH = 1024 };

struct product {
    struct matrix x, staged;
    const struct projection *projections; /* that round x alike */
    unsigned experts_ahead;
};

struct normalization {
    const struct module *norm;
    float epsilon;
    struct matrix x, out;
};

static int read_tile(struct worker *worker, const struct linear *linear, size_t first_row,
                     size_t first_col, struct matrix tile)
{
    return reader_read_tile(&worker->reader, linear->tensor, linear->first_row + first_row,
                            first_col, tile, &worker->err);
}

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

static size_t tile_count(const struct projection *projection)
{
    return divide_up(projection->out.cols, TILE_ROWS) *
           divide_up(projection->out.rows, TILE_TOKENS);
}

/* out = as many rows of the weights as it has, times the staged input. */
static int multiply_rows(struct worker *worker, const struct linear *linear, size_t first_row,
                         struct matrix staged, struct matrix out)
{
    size_t most = staged.cols < FEW_TOKENS ? SHALLOW_DEPTH : TILE_DEPTH;
    size_t depth = round_up(divide_up(linear->cols, divide_up(linear->cols, most)), 128);

    for (size_t col = 0; col < linear->cols; col += depth) {
        struct matrix tile =
            matrix_of(row_of(out, out.rows), out.rows, MIN(linear->cols - col, depth));
        if (read_tile(worker, linear, first_row, col, tile))
            return -1;
        multiply(out, tile, rows_of(staged, col, tile.cols), col > 0);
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

    while (item >= tile_count(projection))
        item -= tile_count(projection++);
    const struct module *module = projection->module;
    size_t token_tiles = divide_up(product->x.rows, TILE_TOKENS);
    size_t first_row = item / token_tiles * TILE_ROWS,
           first_token = item % token_tiles * TILE_TOKENS;
    size_t rows = MIN(projection->out.cols - first_row, (size_t)TILE_ROWS);
    size_t tokens = MIN(product->x.rows - first_token, (size_t)TILE_TOKENS);
    struct matrix out = cols_of(rows_of(projection->out, first_token, tokens), first_row, rows);
    struct matrix transposed = matrix_of(worker->scratch, rows, tokens);

    if (module->next && !first_token)
        read_ahead(module, product->experts_ahead, first_row, rows);
    if (multiply_rows(worker, module->linear, first_row,
                      cols_of(product->staged, first_token, tokens), transposed))
        return -1;
    transpose(out, transposed);
    return module->bias ? add_biases(worker, module->bias, first_row, out) : 0;
}

static int stage_tokens(void *context, struct worker *worker, size_t item)
{
    const struct product *product = context;
    const struct input_rounding *rounding = product->projections->module->rounding;
    size_t first = item * STAGED_TOKENS;
    struct matrix x =
        rows_of(product->x, first, MIN(product->x.rows - first, (size_t)STAGED_TOKENS));

    if (rounding->encoding.code != CODE_FLOAT) {
        struct matrix rounded = matrix_of(worker->scratch, x.rows, x.cols);
        for (size_t row = 0; row < x.rows; row++) {
            memcpy(row_of(rounded, row), row_of(x, row), x.cols * sizeof(float));
            round_input(rounding, row_of(rounded, row), x.cols);
        }
        x = rounded;
    }
    transpose(cols_of(product->staged, first, x.rows), x);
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

int project(struct pass *pass, struct matrix x, const struct projection *projections, size_t count,
            struct error *err)
{
    const struct team *team = &pass->team;
    struct matrix staged = cols_of(pass_take(pass, x.cols, staged_stride(x.rows)), 0, x.rows);

    for (size_t first = 0, end; first < count; first = end) {
        struct product product = { x, staged, projections + first, pass->experts_ahead };
        size_t tiles = 0;

        end = first + count_alike(pass, projections + first, count - first);
        for (size_t i = first; i < end; i++)
            tiles += tile_count(&projections[i]);
        if (team_run(team, divide_up(x.rows, STAGED_TOKENS), stage_tokens, &product, err))
            return -1;
        if (pass->disturb && projections[first].module->group)
            pass->disturb(pass->observer, pass, projections[first].module, x, staged);
        if (team_run(team, tiles, multiply_tile, &product, err))
            return -1;
    }
    pass_drop(pass, staged);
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
