#include "src/calibrate/probes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "quant/noise.h"
#include "src/calibrate/divergence.h"

/* Of the arithmetic of one pass over the calibration text, what the probes may take. */
#define ROUGH_SHARE 0.06
#define CLOSE_SHARE 0.8

enum { LEAST_TOKENS = 24, MOST_TOKENS = 768, TEXT_SAMPLE_TOKENS = 32 };

/* A sink sample has noise in its first token, and one more token that attends to it. */
enum { LEAST_SINKS = 4, SINK_SAMPLE_TOKENS = 2, TOKENS_PER_SINK = 24 };

/* In a long sample, that noise moves each later prediction by about this share of what it does to
 * the second token's. Gradients on SmolLM2 give 0.4 in late layers, and 0.03 in early ones. */
#define LONG_CONTEXT_SHARE 0.2

/* A token that gets no noise. */
enum { QUIET_TOKEN = TOKEN_KINDS };

struct group_tally {
    size_t group;
    struct noise_tally tally;
};

typedef ARRAY(struct group_tally) tally_list;

struct prober {
    const struct calibration_setup *setup;
    struct arena arena;
    size_t tokens, sinks;      /* of one copy; copy 0 has no noise, and copy n has it in group n */
    uint8_t *kinds;            /* of each of its tokens */
    struct sample_set samples; /* all copies */
    struct forward *forward;
    struct states states;
    struct sensitivity *sensitivities;
    struct noise_tally *tallies; /* for each group */
    tally_list *pending;         /* for each routed expert: what it is yet to add to those */
};

static size_t longest_text(const struct calibration_setup *setup)
{
    size_t longest = 0;

    for (size_t i = 0; i < setup->provenance.samples; i++)
        longest = MAX(longest, setup->samples->all.items[i].length);
    return longest;
}

/* 0 if the samples are too short for a probe. On average a copy runs half of the model. */
static size_t probe_tokens_for(const struct calibration_setup *setup)
{
    size_t groups = setup->model->groups.count, tokens = setup->samples->ids.count;
    double share = setup->provenance.measures_closely ? CLOSE_SHARE : ROUGH_SHARE;

    if (!groups || longest_text(setup) < SINK_SAMPLE_TOKENS)
        return 0;
    size_t affordable = (size_t)(2 * share * (double)tokens / (double)groups);
    return MAX((size_t)LEAST_TOKENS, MIN(affordable, MIN(tokens, (size_t)MOST_TOKENS)));
}

/* The noise, a rotation, and scratch. */
static size_t noise_values(size_t rows, size_t width)
{
    return (rows + 2) * width + noise_scratch(rows, width);
}

struct run_cost probes_cost(const struct calibration_setup *setup, unsigned lanes)
{
    const struct model *model = setup->model;
    size_t tokens = probe_tokens_for(setup), all = tokens * (model->groups.count + 1);
    size_t widest = MAX(model_widest_input(model), model->architecture.kv_rank);
    struct run_cost cost = forward_token_cost(model, all);
    size_t of_expert =
        noise_values(tokens, MAX(model->architecture.hidden, model->architecture.expert_width));

    cost.fixed_bytes += MAX(noise_values(tokens, widest), lanes * of_expert) * sizeof(float) +
                        divergence_bytes(model, all);
    cost.operations = (double)model_active_parameters(model) * (double)all;
    return cost;
}

/* ---- The text ---- */

/* From somewhere in the text. With `has_opener` it begins as that sample does, such as with BOS. */
static void add_sample(struct prober *prober, size_t length, bool has_opener)
{
    const struct sample_set *text = prober->setup->samples;
    uint64_t number = prober->samples.all.count, random = XXH3_64bits(&number, sizeof number);
    const struct sample *from = &text->all.items[number % prober->setup->provenance.samples];
    uint32_t ids[TEXT_SAMPLE_TOKENS];

    for (size_t i = 0; i < length; i++)
        ids[i] = text->ids.items[from->first + (random % from->length + i) % from->length];
    if (has_opener)
        ids[0] = text->ids.items[from->first];
    samples_add(&prober->samples, ids, length);
}

static void make_probe(struct prober *prober)
{
    struct sample_set *samples = &prober->samples;
    size_t longest = MIN(longest_text(prober->setup), (size_t)TEXT_SAMPLE_TOKENS);

    prober->kinds = arena_allocate(&prober->arena, prober->tokens, sizeof *prober->kinds);
    prober->sinks = MAX((size_t)LEAST_SINKS, prober->tokens / TOKENS_PER_SINK);
    memset(prober->kinds, QUIET_TOKEN, prober->tokens);
    for (size_t i = 0; i < prober->sinks; i++) {
        prober->kinds[samples->ids.count] = SINK_TOKEN;
        add_sample(prober, SINK_SAMPLE_TOKENS, i % 2);
    }
    while (samples->ids.count < prober->tokens) {
        size_t length = MIN(prober->tokens - samples->ids.count, longest);
        memset(prober->kinds + samples->ids.count + 1, TEXT_TOKEN, length - 1);
        add_sample(prober, length, true);
    }
}

static void add_copies(struct prober *prober)
{
    struct sample_set *samples = &prober->samples;
    size_t count = samples->all.count;
    uint32_t *ids = arena_copy(&prober->arena, samples->ids.items, prober->tokens * sizeof *ids);

    for (size_t copy = 0; copy < prober->setup->model->groups.count; copy++)
        for (size_t i = 0; i < count; i++)
            samples_add(samples, ids + samples->all.items[i].first, samples->all.items[i].length);
}

/* ---- The noise ---- */

/* The rows of x that are to get noise for a group, and their kinds. Returns how many. */
static size_t find_rows(const struct prober *prober, const struct pass *pass, size_t count,
                        size_t group, uint32_t *rows, uint8_t *kinds)
{
    size_t found = 0, first = group * prober->tokens;

    for (size_t row = 0; row < count; row++) {
        size_t token = pass->tokens[row];
        if (token < first || token >= first + prober->tokens ||
            prober->kinds[token - first] == QUIET_TOKEN)
            continue;
        rows[found] = (uint32_t)row;
        kinds[found++] = prober->kinds[token - first];
    }
    return found;
}

struct row_copy {
    struct matrix out, x;
    const uint32_t *rows;
};

static void copy_row(void *context, size_t i)
{
    const struct row_copy *job = context;

    memcpy(row_of(job->out, i), row_of(job->x, job->rows[i]), job->x.cols * sizeof(float));
}

static struct disturbance add_noise(void *observer, const struct pass *pass,
                                    const struct module *module, struct matrix x)
{
    struct prober *prober = observer;
    const struct rotations *rotations = prober->setup->rotations;
    uint32_t rows[MOST_TOKENS];
    uint8_t kinds[MOST_TOKENS];
    size_t count = find_rows(prober, pass, x.rows, module->group, rows, kinds);

    if (!count)
        return (struct disturbance){ 0 };
    struct matrix noise = matrix_of(allocate_floats(noise_values(count, x.cols)), count, x.cols);
    struct rotation rotation =
        rotation_make(x.cols, module->linear->rows + module->group, row_of(noise, count));
    struct noise_request request = {
        .x = noise,
        .kinds = kinds,
        .is_rotated = module->input && rotation_of(rotations, module->input->space),
        .has_feedback = rotations != NULL,
        .is_routed = experts_prefix(module->linear->name) > 0,
        .rotation = &rotation,
        .threads = pass->team.size,
        .scratch = row_of(noise, count + 2),
    };

    parallel_for_rows(pass->team.size, count, copy_row, &(struct row_copy){ noise, x, rows });
    struct group_tally made = { module->group, make_noise(&request) };

    array_push(&prober->pending[pass->batch ? 0 : pass->expert], made);
    /* The scratch is free by now. */
    return (struct disturbance){ noise, memcpy(request.scratch, rows, count * sizeof *rows) };
}

/* In the experts' order, whichever finished first. */
static void add_pending(struct prober *prober)
{
    for (size_t expert = 0; expert <= prober->setup->model->architecture.routing.experts;
         expert++) {
        tally_list *list = &prober->pending[expert];
        for (size_t i = 0; i < list->count; i++)
            noise_tally_add(&prober->tallies[list->items[i].group - 1], &list->items[i].tally);
        free(list->items);
        *list = (tally_list){ 0 };
    }
}

/* ---- The run ---- */

static int branch_copies(struct prober *prober, size_t first, size_t last, struct error *err)
{
    struct matrix buffer =
        matrix_of(prober->forward->pass.pool, prober->tokens, prober->states.width);

    if (states_load(&prober->states, 0, buffer, err))
        return -1;
    for (size_t copy = first; copy <= last; copy++)
        if (states_store(&prober->states, copy * prober->tokens, buffer, err))
            return -1;
    return 0;
}

/* For the copies that have branched off by now. */
static int run_sublayer(struct prober *prober, const struct sublayer *sublayer, struct error *err)
{
    struct forward *forward = prober->forward;
    size_t tokens = (sublayer->last_group + 1) * prober->tokens;
    size_t count = divide_up(tokens, forward->batch_tokens);
    struct batch *last = &forward->batches.items[count - 1], whole = *last;

    last->sample_count = whole.sample_count * (tokens - whole.first) / whole.tokens;
    last->tokens = tokens - whole.first;
    int status = forward_sublayer(forward, prober->setup->model, sublayer, forward->batches.items,
                                  count, &prober->states, err);
    *last = whole;
    add_pending(prober);
    return status;
}

static int run_model(struct prober *prober, struct error *err)
{
    const struct model *model = prober->setup->model;
    struct reporter *reporter = prober->setup->reporter;
    struct progress progress = { "measuring", "blocks", 0, model->sublayer_count };

    if (forward_embed(prober->forward, model, &prober->states, err))
        return -1;
    for (size_t branched = 0; progress.done < progress.total;) {
        const struct sublayer *sublayer = &model->sublayers[progress.done];
        if (branch_copies(prober, branched + 1, sublayer->last_group, err) ||
            run_sublayer(prober, sublayer, err))
            return -1;
        branched = sublayer->last_group;
        progress.done++;
        reporter->progress(reporter, &progress);
    }
    return 0;
}

/* ---- The gains ---- */

/* Calibration will name the weight that gave a NaN. */
static float sound(double value)
{
    return isfinite((float)value) && value > 0 ? (float)value : 0;
}

static struct rounding_errors means_of(struct rounding_errors sums, double noise)
{
    return (struct rounding_errors){ sound(sums.weights / noise),
                                     sound(sums.dynamic_inputs / noise),
                                     sound(sums.static_inputs / noise) };
}

/* `kls` has one for each token of the group's copy. */
static void finish_group(const struct prober *prober, size_t index, const float *kls)
{
    struct sensitivity *sensitivity = &prober->sensitivities[index];
    double noise = NOISE_LEVEL * NOISE_LEVEL, own = 0, later = 0, text = 0;
    size_t text_tokens = 0;

    for (size_t token = 0; token < prober->tokens; token++)
        if (prober->kinds[token] == SINK_TOKEN) {
            own += kls[token];
            later += kls[token + 1];
        } else if (prober->kinds[token] == TEXT_TOKEN) {
            text += kls[token];
            text_tokens++;
        }
    for (enum token_kind kind = 0; kind < TOKEN_KINDS; kind++) {
        const struct noise_tally *tally = &prober->tallies[index];
        sensitivity->plain[kind] = means_of(tally->plain[kind], tally->noise[kind]);
        sensitivity->smoothed[kind] = means_of(tally->smoothed[kind], tally->noise[kind]);
    }
    sensitivity->own_gain = sound(own / (double)prober->sinks / noise);
    sensitivity->gains[SINK_TOKEN] =
        sound(LONG_CONTEXT_SHARE * later / (double)prober->sinks / noise);
    sensitivity->gains[TEXT_TOKEN] = sound(text / (double)text_tokens / noise);
}

static int find_gains(struct prober *prober, struct error *err)
{
    const struct model *model = prober->setup->model;
    struct matrix kls = matrix_of(allocate_floats(prober->samples.ids.count),
                                  model->groups.count + 1, prober->tokens);
    int status = divergence_measure(prober->forward, model, &prober->states, kls, err);

    for (size_t i = 0; i < model->groups.count && !status; i++)
        finish_group(prober, i, row_of(kls, i + 1));
    free(kls.values);
    return status;
}

int probes_measure(const struct calibration_setup *setup, struct forward *forward,
                   struct sensitivity *sensitivities, struct error *err)
{
    size_t groups = setup->model->groups.count;
    struct prober prober = { setup, .tokens = probe_tokens_for(setup), .forward = forward,
                             .sensitivities = sensitivities };
    size_t batch_tokens = forward_size_of(setup->model, setup->samples).batch_tokens;

    memset(sensitivities, 0, groups * sizeof *sensitivities);
    if (!prober.tokens)
        return 0;
    prober.tallies = arena_allocate(&prober.arena, groups, sizeof *prober.tallies);
    prober.pending = arena_allocate(&prober.arena, setup->model->architecture.routing.experts + 1,
                                    sizeof *prober.pending);
    make_probe(&prober);
    add_copies(&prober);
    forward_set_samples(forward, &prober.samples,
                        batch_tokens - batch_tokens % prober.tokens); /* whole copies */
    forward->pass.disturb = add_noise;
    forward->pass.observer = &prober;

    bool failed = forward_open_states(forward, &prober.states,
                                      state_width(&setup->model->architecture), err) ||
                  run_model(&prober, err) || find_gains(&prober, err);
    states_close(&prober.states);
    forward->pass.disturb = NULL;
    forward_set_samples(forward, setup->samples, batch_tokens);
    samples_free(&prober.samples);
    arena_free(&prober.arena);
    return failed ? -1 : 0;
}
