/* Checks the numbers that go with quantized weights. */
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "formats/dialects/ascend.h"
#include "src/model/input_rounding.h"
#include "src/verify/verify.h"

/* msModelSlim computes in the model's dtype, so its figures are off by a few BF16 roundings. */
#define TOLERANCE 0x1p-6

enum { CHUNK = 4096 };

struct value_check {
    const struct checkpoint *checkpoint;
    const struct linear_set *linears;
    struct input_rounding *roundings; /* for each linear */
    struct findings *findings;
};

/* A worker's findings arrive as errors. */
static int pass_on(const struct value_check *check, struct worker *worker)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    pthread_mutex_lock(&lock);
    findings_take(check->findings, FINDING_PROBLEM, &worker->err);
    pthread_mutex_unlock(&lock);
    return 0;
}

static int check_scale(const struct value_check *check, const struct stored_tensor *scale,
                       bool must_be_positive, struct worker *worker)
{
    uint64_t count = scale ? shape_elements(scale->shape) : 0;

    for (uint64_t first = 0; first < count && !has_error(&worker->err); first += CHUNK) {
        size_t n = MIN(count - first, (uint64_t)CHUNK);
        if (read_numbers(scale, first, worker->scratch, n, &worker->err))
            break;
        for (size_t i = 0; i < n && !has_error(&worker->err); i++)
            if (!(isfinite(worker->scratch[i]) && (worker->scratch[i] > 0 || !must_be_positive)))
                error_add(&worker->err, BLAME_INPUT,
                          "%s: %s holds %g at element %" PRIu64
                          ", and a scale must be finite%s" REQUANTIZE,
                          scale->file->path, scale->name, worker->scratch[i], first + i,
                          must_be_positive ? " and positive" : "");
    }
    return pass_on(check, worker);
}

static int check_paired_scale(void *context, struct worker *worker, size_t index)
{
    const struct value_check *check = context;
    const struct tensor *tensor = &check->checkpoint->tensors.items[index];

    /* NVFP4 has scales of 0, and some makers of INT4 use negative ones. */
    if (!tensor->packing)
        return check_scale(check, tensor->scale, true, worker);
    check_scale(check, tensor->scale_divisor, true, worker);
    check_scale(check, tensor->scale_factor, false, worker);
    return check_scale(check, tensor->scale, false, worker);
}

static int check_named_scale(void *context, struct worker *worker, size_t index)
{
    static const char *const names[] = { "*.weight_scale", "*.weight_scale_inv", "*.input_scale",
                                         "*.deq_scale", NULL };
    const struct value_check *check = context;
    const struct stored_tensor *tensor = &check->checkpoint->shards.tensors.items[index];
    bool is_readable = is_plain_float(tensor->dtype) || tensor->dtype == DTYPE_I64;

    return is_readable && matches_any(tensor->name, names)
               ? check_scale(check, tensor, !check->checkpoint->dialect.has_packed_codes, worker)
               : 0;
}

/* The tensors of a static Ascend linear that say the same thing twice. */
struct static_parts {
    const struct stored_tensor *deq_scale, *quant_bias, *bias, *weight_scale;
    struct affine grid;
};

static int check_static_row(const struct linear *linear, const struct static_parts *parts,
                            uint64_t row, struct worker *worker)
{
    struct error *err = &worker->err;
    float deq, bias = 0, weight_scale;
    int32_t stored;

    if (read_numbers(parts->deq_scale, row, &deq, 1, err) ||
        (parts->bias && read_numbers(parts->bias, row, &bias, 1, err)) ||
        (parts->weight_scale && read_numbers(parts->weight_scale, row, &weight_scale, 1, err)) ||
        input_read(parts->quant_bias->file, parts->quant_bias->offset + row * sizeof stored,
                   &stored, sizeof stored, err) ||
        reader_unpack(&worker->reader, linear->tensor, row * linear->cols, worker->scratch,
                      linear->cols, err))
        return -1;
    double product = parts->weight_scale ? (double)parts->grid.scale * weight_scale : deq;
    if (!(deq > 0 && fabs(deq - product) <= TOLERANCE * product + 0x1p-24))
        return refuse(err,
                      "%s is %g in row %" PRIu64 ", not input_scale x weight_scale = %g" REQUANTIZE,
                      parts->deq_scale->name, deq, row, product);

    double shift = (double)parts->grid.zero_point *
                   sum_of_codes((const int8_t *)worker->scratch, linear->cols);
    double wanted = (double)bias / deq - shift;
    if (!(fabs(stored - wanted) <= 2 + TOLERANCE * (fabs((double)bias / deq) + fabs(shift))))
        return refuse(err,
                      "%s is %" PRId32 " in row %" PRIu64
                      ", but the bias, the codes and input_offset make it %.0f" REQUANTIZE,
                      parts->quant_bias->name, stored, row, wanted);
    return 0;
}

static bool has_rows(const struct stored_tensor *tensor, uint64_t rows)
{
    return tensor && shape_elements(tensor->shape) == rows;
}

static int check_static_linear(void *context, struct worker *worker, size_t index)
{
    const struct value_check *check = context;
    const struct shard_set *shards = &check->checkpoint->shards;
    const struct linear *linear = &check->linears->all.items[index];
    struct static_parts parts = { shards_find(shards, linear->name, ".deq_scale"),
                                  shards_find(shards, linear->name, ".quant_bias"),
                                  shards_find(shards, linear->name, ".bias"),
                                  shards_find(shards, linear->name, ".weight_scale"),
                                  check->roundings[index].grid };

    /* The rules report parts that are missing or misshapen. */
    if (!check->roundings[index].is_static || !has_rows(parts.deq_scale, linear->rows) ||
        !has_rows(parts.quant_bias, linear->rows) || parts.quant_bias->dtype != DTYPE_I32 ||
        linear->tensor->packing || linear->cols > VERIFY_SCRATCH)
        return 0;
    parts.weight_scale = has_rows(parts.weight_scale, linear->rows) ? parts.weight_scale : NULL;
    reader_expect(&worker->reader, linear->tensor, 0, linear->rows * linear->cols);
    for (uint64_t row = 0; row < linear->rows; row++)
        if (check_static_row(linear, &parts, row, worker))
            break;
    return pass_on(check, worker);
}

static int check_bias_row(const struct linear *linear, const struct stored_tensor *bias,
                          uint64_t row, struct worker *worker)
{
    const int8_t *codes = (const int8_t *)worker->scratch;
    uint64_t shares = bias->shape.dims[1], width = linear->cols / shares;
    float stored[SCALE_BIAS_SHARES], scale;

    if (read_numbers(bias, row * shares, stored, shares, &worker->err) ||
        read_numbers(linear->tensor->scale, row, &scale, 1, &worker->err) ||
        reader_unpack(&worker->reader, linear->tensor, row * linear->cols, worker->scratch,
                      linear->cols, &worker->err))
        return -1;
    for (uint64_t i = 0; i < shares; i++) {
        double wanted = 8.0 * scale * sum_of_codes(codes + i * width, width);
        /* Less than one code's worth is no fault. */
        if (!(fabs(stored[i] - wanted) <= 4 * fabsf(scale) + TOLERANCE * fabs(wanted)))
            return refuse(&worker->err,
                          "%s is %g in row %" PRIu64
                          ", but the codes and the scale make it %g" REQUANTIZE,
                          bias->name, stored[i], row, wanted);
    }
    return 0;
}

static int check_scale_bias(void *context, struct worker *worker, size_t index)
{
    const struct value_check *check = context;
    const struct linear *linear = &check->linears->all.items[index];
    const struct stored_tensor *bias =
        shards_find(&check->checkpoint->shards, linear->name, ".scale_bias");

    /* The rules report one that is missing or misshapen. */
    if (!bias || !is_w4a8(dialect_claim(&check->checkpoint->dialect, linear->name).scheme) ||
        !is_plain_float(bias->dtype) || bias->shape.rank != 2 ||
        linear->tensor->code != CODE_INT4 || linear->cols > VERIFY_SCRATCH ||
        !(has_rows(bias, linear->rows) || has_rows(bias, linear->rows * SCALE_BIAS_SHARES)) ||
        bias->shape.dims[0] != linear->rows)
        return 0;
    reader_expect(&worker->reader, linear->tensor, 0, linear->rows * linear->cols);
    for (uint64_t row = 0; row < linear->rows; row++)
        if (check_bias_row(linear, bias, row, worker))
            break;
    return pass_on(check, worker);
}

static int check_cache_scale(void *context, struct worker *worker, size_t index)
{
    const struct value_check *check = context;
    const struct stored_tensor *tensor = &check->checkpoint->shards.tensors.items[index];
    const struct cache_names *names = cache_names[dialect_cache_code(&check->checkpoint->dialect)];
    bool is_scale = ends_with(tensor->name, names[CACHE_KEYS].scale) ||
                    ends_with(tensor->name, names[CACHE_VALUES].scale);

    return is_scale && is_plain_float(tensor->dtype) ? check_scale(check, tensor, true, worker) : 0;
}

/* Ascend servers keep one input grid for a fused group; vLLM takes the widest of its members'. */
static void check_input_grids(const struct value_check *check)
{
    const struct linear *linears = check->linears->all.items;
    bool must_agree = is_ascend_format(check->checkpoint->dialect.format);
    struct arena arena = { 0 };
    struct table firsts = { 0 };
    struct error err = { 0 };

    for (size_t i = 0; i < check->linears->all.count; i++) {
        struct input_rounding *own = &check->roundings[i];
        bool has_scale = shards_find(&check->checkpoint->shards, linears[i].name, ".input_scale");
        if (has_scale && input_rounding_read(own, &linears[i], check->checkpoint, &err))
            own->is_static = false;
        findings_take(check->findings, FINDING_PROBLEM, &err);

        const char *group = own->is_static && must_agree
                                ? fused_group_of(linears[i].name, check->checkpoint->config, &arena)
                                : NULL;
        const struct linear *first = group ? table_add(&firsts, group, &linears[i]) : NULL;
        if (first && !same_rounding(own, &check->roundings[first - linears]))
            problem(
                check->findings,
                "%s and %s differ in input_scale or input_offset, but servers fuse them" REQUANTIZE,
                first->name, linears[i].name);
    }
    table_free(&firsts);
    arena_free(&arena);
}

static void check_linears(const struct checkpoint *checkpoint, const struct team *team,
                          struct findings *findings)
{
    struct linear_set linears = { 0 };
    struct error err = { 0 };

    linears_find(&linears, checkpoint, &err);
    findings_take(findings, FINDING_PROBLEM, &err);

    struct value_check check = { checkpoint, &linears,
                                 allocate(linears.all.count, sizeof *check.roundings), findings };
    team_run(team, checkpoint->tensors.count, check_paired_scale, &check, &err);
    check_input_grids(&check);
    if (is_ascend_format(checkpoint->dialect.format)) {
        team_run(team, linears.all.count, check_static_linear, &check, &err);
        team_run(team, linears.all.count, check_scale_bias, &check, &err);
    }
    if (dialect_cache_code(&checkpoint->dialect))
        team_run(team, checkpoint->shards.tensors.count, check_cache_scale, &check, &err);
    free(check.roundings);
    linears_free(&linears);
}

void check_values(const struct checkpoint *checkpoint, const struct team *team,
                  struct findings *findings)
{
    struct value_check by_name = { .checkpoint = checkpoint, .findings = findings };
    size_t first = findings->of[FINDING_PROBLEM].count;
    struct error unused = { 0 };

    if (checkpoint->by_name.count)
        check_linears(checkpoint, team, findings);
    else
        team_run(team, checkpoint->shards.tensors.count, check_named_scale, &by_name, &unused);
    findings_sort(findings, first);
    checkpoint_spare_cache(checkpoint);
}
