/* DeepSeek-V4's mixture. In its first layers a table gives each token's experts by the token's id,
 * and the router only weighs them. The other layers route as mixture.c does. */
#include <inttypes.h>

#include "src/model/blocks/mixture.h"
#include "src/model/products.h"
#include "src/model/settings.h"

enum { HIDDEN, EXPERTS, BIASED_EXPERTS, TOKENS, PICKS };
enum { ROUTER, ROUTER_BIAS, TABLE };

// clang-format off
static const struct block_part parts[] = {
    [ROUTER] =      { "gate", .rows = EXPERTS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    [ROUTER_BIAS] = { "gate.bias", PART_VECTOR, .rows = BIASED_EXPERTS,
                      .other_names = LIST("gate.e_score_correction_bias") },
    [TABLE] =       { "gate.tid2eid", PART_INDICES, .rows = TOKENS, .cols = PICKS },
};
// clang-format on

struct table_job {
    const struct pass *pass;
    const struct tensor *table;
    struct matrix logits;
};

static void read_scoring(struct routing *routing, const struct settings *settings)
{
    const char *function = json_string(settings->config, "scoring_func");

    if (!function || text_is(function, "sqrtsoftplus"))
        return;
    routing->is_root_softplus = false;
    routing->is_sigmoid = text_is(function, "sigmoid");
    if (!routing->is_sigmoid && !text_is(function, "softmax"))
        bad_setting(settings, "scoring_func", "sqrtsoftplus, sigmoid or softmax");
}

/* transformers saves a type for each layer, and vLLM counts them. */
static void read_mixture(struct architecture *out, const struct settings *settings)
{
    json_object *types = read_list(settings, "mlp_layer_types");
    int64_t stated = read_integer(settings, "num_hash_layers", 3);

    mixture_block.read(out, settings);
    read_scoring(&out->routing, settings);
    out->hashed_layers = types ? 0 : MAX(stated, 0);
    for (size_t i = 0; i < json_length(types); i++)
        out->hashed_layers += text_is(json_text(json_object_array_get_idx(types, i)), "hash_moe");
}

static struct block_sizes measure(const struct architecture *sizes)
{
    uint64_t experts = sizes->routing.experts;

    return (struct block_sizes){
        .of = { [HIDDEN] = sizes->hidden, [EXPERTS] = experts, [BIASED_EXPERTS] = experts },
        .pool_width = mixture_block.measure(sizes).pool_width,
    };
}

static struct block_sizes measure_hashed(const struct architecture *sizes)
{
    struct block_sizes block = measure(sizes);

    block.of[BIASED_EXPERTS] = 0;
    block.of[TOKENS] = sizes->vocabulary;
    block.of[PICKS] = sizes->routing.top_k;
    return block;
}

static int read_index(struct worker *worker, const struct tensor *table, uint64_t element,
                      int64_t *index)
{
    union {
        int32_t narrow;
        int64_t wide;
    } stored;

    if (reader_unpack(&worker->reader, table, element, &stored, 1, &worker->err))
        return -1;
    *index = table->data->dtype == DTYPE_I32 ? stored.narrow : stored.wide;
    return 0;
}

static int look_up_token(void *context, struct worker *worker, size_t row)
{
    const struct table_job *job = context;
    const struct pass *pass = job->pass;
    const struct routing *routing = &pass->architecture->routing;
    struct pick *picks = picks_of_batch(pass) + row * routing->top_k;
    uint64_t id = pass->ids[pass->tokens[row]];

    reader_expect(&worker->reader, job->table, 0, job->table->rows * job->table->cols);
    for (size_t i = 0; i < routing->top_k; i++) {
        int64_t expert;
        if (read_index(worker, job->table, id * routing->top_k + i, &expert))
            return -1;
        if (expert < 0 || (uint64_t)expert >= routing->experts)
            return refuse(&worker->err,
                          "%s: %s sends token %" PRIu64 " to expert %" PRId64
                          ", but there are %zu; check that the config and all the shards are of "
                          "one release",
                          job->table->data->file->path, job->table->name, id, expert,
                          routing->experts);
        picks[i].expert = (uint32_t)expert;
    }
    weigh_picks(routing, row_of(job->logits, row), picks);
    return 0;
}

static int route_by_table(struct pass *pass, const struct module *router,
                          const struct tensor *table, struct matrix x, struct error *err)
{
    struct table_job job = { pass, table, pass_take(pass, x.rows, router->linear->rows) };

    if (project_one(pass, router, x, job.logits, err))
        return -1;
    return team_run(&pass->team, x.rows, look_up_token, &job, err);
}

static int run(struct pass *pass, const struct block *block, struct matrix x, struct matrix out,
               struct error *err)
{
    const struct module *modules = block->modules;
    const struct tensor *table = modules[TABLE].weight;
    struct module router = modules[ROUTER];

    router.bias = NULL; /* gate.bias steers the choice, and is no part of the logits */
    if (table ? route_by_table(pass, &router, table, x, err)
              : route_batch(pass, &router, modules[ROUTER_BIAS].weight, x, err))
        return -1;
    return run_shared_expert(pass, x, out, err);
}

#define KIND(number, sizes)                                                              \
    parts, COUNT_OF(parts), .fingerprint = (number), .name = "ffn", .has_experts = true, \
                            .measure = (sizes), .run = run

static const struct block_kind scored_block = { KIND(12, measure) };

static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    return layer < MIN(sizes->hashed_layers, sizes->depth) ? &hashed_mixture_block : &scored_block;
}

const struct block_kind hashed_mixture_block = { KIND(11, measure_hashed),
                                                 .for_layer = kind_for_layer,
                                                 .read = read_mixture };
