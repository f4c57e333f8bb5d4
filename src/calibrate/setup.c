#include "src/calibrate/setup.h"

#include <math.h>

#include "quant/gptq.h"
#include "src/calibrate/encode.h"
#include "src/calibrate/probes.h"

static size_t largest_linear(const struct model *model)
{
    size_t largest = 0;

    for (size_t i = 0; i < model->linears.all.count; i++) {
        const struct linear *linear = &model->linears.all.items[i];
        if (linear->role != ROLE_EMBEDDING && linear->role != ROLE_HEAD)
            largest = MAX(largest, linear->rows * linear->cols);
    }
    return largest;
}

/* Searching and encoding borrow the forward pass's pool, which is idle by then. */
struct forward_size calibration_size_of(const struct calibration_setup *setup, unsigned workers,
                                        unsigned lanes)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    struct forward_size size = forward_size_of(model, setup->samples);
    size_t whole = MAX(size.pool_values, search_pool_values(model_widest_input(model), workers));
    size_t expert =
        MAX(size.expert_pool_values, search_pool_values(sizes->expert_width, SEARCH_HELPERS));

    if (setup->rotations) {
        whole = MAX(whole, encode_pool_values(largest_linear(model)));
        expert = MAX(expert, encode_pool_values(sizes->expert_width * sizes->hidden));
    }
    size.pool_values = whole;
    size.expert_pool_values = expert;
    forward_size_add_lanes(&size, model, setup->samples->ids.count, lanes);
    return size;
}

static size_t input_values(const struct calibration_setup *setup, size_t width)
{
    size_t values = input_stats_values(width) + (setup->rotations ? transform_values(width) : 0);

    if (setup->packs_factors)
        values += gptq_packed_values(width, gemm_for(setup->provenance.precision));
    return values;
}

/* At one time there are a sublayer's input, one that a norm of its block makes, and the inner
 * inputs of its blocks. */
static size_t held_values(const struct calibration_setup *setup, unsigned lanes)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    size_t inner = lanes * input_values(setup, sizes->expert_width), normed = 0;

    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        if (!is_normed(input))
            inner = MAX(inner, input_values(setup, input->width));
        else if (input->producer->part)
            normed = MAX(normed, input_values(setup, input->width));
    }
    return input_values(setup, sizes->hidden) + normed + inner;
}

/* An input's share of the work. Encoding passes over each weight about this many times more. */
static void add_input_work(struct run_cost *cost, const struct calibration_setup *setup,
                           const struct linear_input *input, double tokens)
{
    enum { ENCODING_PASSES = 8 };
    const struct routing *routing = &setup->model->architecture.routing;
    double share = (double)routing->top_k / (double)MAX(routing->experts, 1);
    double own_tokens = input->is_routed ? share * tokens : tokens, width = (double)input->width;

    cost->operations += 2 * search_products(input);
    cost->values += (setup->rotations ? 8 : 1) * own_tokens * width;
    if (setup->rotations)
        cost->operations += 2 * encode_products(input, own_tokens);
    for (size_t i = 0; i < input->consumer_count; i++) {
        const struct linear *linear = input->consumers[i]->linear;
        double rows = (double)linear->rows;
        cost->values += (experts_prefix(linear->name) ? share : 1) * tokens * (rows + width) +
                        (setup->rotations ? ENCODING_PASSES : 0.5) * rows * width;
    }
}

static void add_work(struct run_cost *cost, const struct calibration_setup *setup)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    double tokens = (double)setup->samples->ids.count;

    cost->operations += 2 * (double)model_active_parameters(model) * tokens *
                        (double)calibrated_sublayers(model) / (double)model->sublayer_count;
    for (size_t i = 0; i < model->inputs.count; i++)
        add_input_work(cost, setup, model->inputs.items[i], tokens);
    for (size_t i = 0; i < setup->samples->all.count; i++) {
        double scores = pow((double)setup->samples->all.items[i].length, 2) / 2 *
                        (double)(sizes->depth * sizes->heads);
        cost->operations += 4 * scores * (double)sizes->head_width;
        cost->values += 2 * scores;
    }
}

/* The probes run first, and free their tokens. */
struct run_cost calibration_cost_of(const struct calibration_setup *setup, unsigned lanes)
{
    enum { BYTES_PER_TOKEN = 8, BYTES_PER_INPUT = KIB };
    size_t tokens = setup->samples->ids.count;
    struct run_cost cost = forward_cost(calibration_size_of(setup, 0, lanes));
    struct run_cost own = forward_token_cost(setup->model, tokens),
                    probes = probes_cost(setup, lanes);

    own.fixed_bytes += held_values(setup, lanes) * sizeof(float) + tokens * BYTES_PER_TOKEN;
    cost.fixed_bytes +=
        MAX(own.fixed_bytes, probes.fixed_bytes) + setup->model->inputs.count * BYTES_PER_INPUT;
    cost.worker_bytes += search_values_per_thread() * sizeof(float);
    cost.state_bytes = MAX(own.state_bytes, probes.state_bytes);
    cost.f32_operations = probes.operations;
    add_work(&cost, setup);
    return cost;
}
