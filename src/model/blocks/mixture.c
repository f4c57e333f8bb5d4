/* A mixture of experts. Its run picks each token's experts, and gives the shared expert's output.
 * forward.c then hands each routed expert all of its tokens, so that its weights are read once. */
#include "src/model/blocks/mixture.h"

#include <math.h>
#include <string.h>

#include "quant/layer_math.h"
#include "src/model/products.h"
#include "src/model/settings.h"

enum { ROUTED_TOKENS = 64 };

enum { HIDDEN, EXPERTS, BIASED_EXPERTS, SHARED_GATES };
enum { ROUTER, ROUTER_BIAS, SHARED_GATE };

// clang-format off
static const struct block_part parts[] = {
    [ROUTER] =      { "gate", .rows = EXPERTS, .cols = HIDDEN, .reads = BLOCK_INPUT,
                      .bias = BIAS_ROUTER, .usage.role = ROLE_ROUTER },
    [ROUTER_BIAS] = { "gate.e_score_correction_bias", PART_VECTOR, .rows = BIASED_EXPERTS,
                      .other_names = LIST("e_score_correction_bias",
                                          "moe_statics.e_score_correction_bias",
                                          "gate.moe_statics.e_score_correction_bias") },
    [SHARED_GATE] = { "shared_expert_gate", .rows = SHARED_GATES, .cols = HIDDEN,
                      .reads = BLOCK_INPUT, .usage.role = ROLE_ROUTER },
};
// clang-format on

struct router_job {
    const struct routing *routing;
    const struct tensor *bias;
    struct matrix logits;
    struct pick *picks;
};

static void read_routing(struct routing *out, const struct mixture *mixture,
                         const struct settings *settings)
{
    json_object *config = settings->config;
    const char *count = first_key(
        settings, LIST("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"));

    *out = mixture->routing;
    out->experts = read_size(settings, count, 0, MAX_EXPERTS);
    out->top_k = read_size(
        settings,
        first_key(settings, LIST("num_experts_per_tok", "moe_k", "moe_top_k", "top_k_experts")), 0,
        (int64_t)out->experts);
    out->scale = (float)read_real(settings, config, mixture->keys.routed_scale, 1, 0);
    out->least_sum =
        (float)read_real(settings, config, mixture->keys.least_sum, out->least_sum, -1);
    if (mixture->has_normalize_flag)
        out->normalizes = read_flag(settings, config, "norm_topk_prob", out->normalizes);
    if (out->group_score == GROUPS_BY_BEST &&
        !text_is(json_string(config, "topk_method"), "group_limited_greedy"))
        out->group_score = GROUPS_NONE;
    if (out->group_score == GROUPS_NONE)
        return;
    out->groups = read_size(settings, "n_group", 1, (int64_t)out->experts);
    out->kept_groups = read_size(settings, "topk_group", 1, (int64_t)out->groups);
    if (out->experts % out->groups || out->experts / out->groups * out->kept_groups < out->top_k)
        bad_setting(settings, "n_group",
                    "a divisor of the experts, with enough of them in topk_group");
}

static void read_mixture(struct architecture *out, const struct settings *settings)
{
    const struct mixture *mixture = out->family->mixture;
    const struct mixture_keys *keys = &mixture->keys;
    int64_t shared = read_integer(settings, keys->shared_count, 0);

    read_routing(&out->routing, mixture, settings);
    out->has_router_bias = mixture->has_router_bias;
    out->expert_width = read_size(settings, keys->expert_width, 0, MAX_WIDTH);
    out->shared_width = out->expert_width * MIN(MAX(shared, 0), MAX_EXPERTS);
    if (keys->gated_shared_width)
        out->shared_width = read_size(settings, keys->gated_shared_width, 0, MAX_WIDTH);
    out->first_sparse = read_integer(settings, keys->first_sparse, 0);
    out->last_sparse = read_integer(settings, keys->last_sparse, -1); /* -1 wraps to no end */
    out->sparse_step = read_size(settings, keys->sparse_step, 1, MAX_DEPTH);
    out->dense_layers = read_list(settings, keys->dense_layers);
    out->mlp_types = read_list(settings, keys->layer_types);
    out->sparse_layers = json_member(settings->config, keys->sparse_layers);
    if (out->sparse_layers &&
        strlen(json_compact(out->sparse_layers)) > (size_t)MAX_DEPTH * sizeof "4096,")
        bad_setting(settings, keys->sparse_layers, "no longer than the model");
    if (json_length(out->dense_layers) > MAX_DEPTH)
        bad_setting(settings, keys->dense_layers, "no longer than the model");
}

static struct block_sizes measure(const struct architecture *sizes)
{
    uint64_t experts = sizes->routing.experts;

    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden,
                [EXPERTS] = experts,
                [BIASED_EXPERTS] = sizes->has_router_bias ? experts : 0,
                [SHARED_GATES] = sizes->family->mixture->keys.gated_shared_width ? 1 : 0 },
        .pool_width = experts + 1 + shared_expert_block.measure(sizes).pool_width,
    };
}

static int route_tokens(void *context, struct worker *worker, size_t item)
{
    const struct router_job *job = context;
    size_t experts = job->routing->experts, end = MIN((item + 1) * ROUTED_TOKENS, job->logits.rows);
    float *bias = job->bias ? worker->scratch : NULL;

    if (bias && reader_read_at(&worker->reader, job->bias, 0, bias, experts, &worker->err))
        return -1;
    for (size_t token = item * ROUTED_TOKENS; token < end; token++)
        route_token(job->routing, row_of(job->logits, token), bias, worker->scratch + experts,
                    job->picks + token * job->routing->top_k);
    return 0;
}

int route_batch(struct pass *pass, const struct module *router, const struct tensor *bias,
                struct matrix x, struct error *err)
{
    const struct routing *routing = &pass->architecture->routing;
    struct router_job job = { routing, bias, pass_take(pass, x.rows, routing->experts),
                              picks_of_batch(pass) };

    if (project_one(pass, router, x, job.logits, err))
        return -1;
    return team_run(&pass->team, divide_up(x.rows, ROUTED_TOKENS), route_tokens, &job, err);
}

static void clear_row(void *context, size_t token)
{
    const struct row_job *job = context;

    memset(row_of(job->out, token), 0, job->out.cols * sizeof(float));
}

int run_shared_expert(struct pass *pass, struct matrix x, struct matrix out, struct error *err)
{
    const struct block *shared = &pass->sublayer->shared_expert;

    if (shared->kind)
        return shared->kind->run(pass, shared, x, out, err);
    pass_for_rows(pass, clear_row, (struct row_job){ .out = out });
    return 0;
}

static void gate_row(void *context, size_t token)
{
    const struct row_job *job = context;

    scale_all(row_of(job->out, token), job->out.cols, 1 / (1 + expf(-*row_of(job->in, token))));
}

/* out *= sigmoid(gate(x)) */
static int gate_shared_expert(struct pass *pass, const struct module *gate, struct matrix x,
                              struct matrix out, struct error *err)
{
    struct matrix logits = pass_take(pass, x.rows, 1);

    if (project_one(pass, gate, x, logits, err))
        return -1;
    pass_for_rows(pass, gate_row, (struct row_job){ out, .in = logits });
    return 0;
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct module *modules = block->modules;

    if (route_batch(pass, &modules[ROUTER], modules[ROUTER_BIAS].weight, x, err) ||
        run_shared_expert(pass, x, out, err))
        return -1;
    if (!modules[SHARED_GATE].weight)
        return 0;
    pass_note_peak(pass, out);
    return gate_shared_expert(pass, &modules[SHARED_GATE], x, out, err);
}

const struct block_kind mixture_block = { parts,
                                          COUNT_OF(parts),
                                          .fingerprint = 2,
                                          .has_experts = true,
                                          .read = read_mixture,
                                          .measure = measure,
                                          .run = run };
