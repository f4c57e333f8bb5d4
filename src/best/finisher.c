#include "src/best/finisher.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "src/plan/folds.h"

/* The embedding and the head are done in parts. */
static size_t largest_layer(const struct model *model)
{
    size_t largest = 0;

    for (size_t i = 0; i < model->linears.all.count; i++) {
        const struct linear *linear = &model->linears.all.items[i];
        if (linear->role != ROLE_EMBEDDING && linear->role != ROLE_HEAD)
            largest = MAX(largest, linear->rows * linear->cols);
    }
    return largest;
}

struct run_cost finisher_cost_of(const struct model *model, const struct sample_set *samples)
{
    const struct architecture *sizes = &model->architecture;
    size_t inner = 0;
    double products = 0;

    for (size_t i = 0; i < model->places.count; i++) {
        const struct place *place = model->places.items[i];
        double side = (double)segment_width(place->width), rows = (double)samples->ids.count;
        if (place->is_routed)
            rows *= (double)sizes->routing.picks / (double)sizes->routing.experts;
        for (size_t k = 0; k < place->consumer_count; k++)
            rows += (double)place->consumers[k]->linear->rows;
        products += (double)place->width * side * (rows / 2 + side / 6);
        inner = MAX(inner, place->norm ? 0 : hessian_values(place->width) + 2 * place->width);
    }
    size_t held = inner + hessian_values(sizes->hidden) + hessian_values(sizes->q_rank) +
                  4 * (sizes->hidden + sizes->q_rank);
    return (struct run_cost){ .fixed_bytes =
                                  held * sizeof(float) + largest_layer(model) * (sizeof(float) + 2),
                              .operations = 2 * products };
}

uint64_t finisher_work_bytes(const struct plan *plan)
{
    uint64_t bytes = plan_bytes(plan);

    /* What dtype_for() keeps wider than the output does. */
    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        bytes += linear->rows *
                 (2 + linear->cols * (linear->role == ROLE_ROUTER
                                          ? 2
                                          : has_codes(plan->linears[i].scheme, CODE_E4M3)));
    }
    return bytes;
}

static void site_close(struct site *site)
{
    basis_close(&site->basis);
    free(site->hessian.values);
    free(site->divisors);
    free(site->schemes);
    *site = (struct site){ 0 };
}

static bool is_int8(const struct scheme *scheme)
{
    return scheme && !has_codes(scheme, CODE_E4M3);
}

static bool may_be_int8(const struct plan *plan, const struct place *place)
{
    for (size_t i = 0; i < place->consumer_count; i++)
        if (is_int8(intended_scheme(plan->policy, place->consumers[i]->linear->name)))
            return true;
    return false;
}

static struct site *site_of(struct finisher *finisher, const struct place *place)
{
    size_t normed = place->space == SPACE_QUERY_LATENT ? SITE_LATENT : SITE_INPUT;
    struct site *site = &finisher->sites[place->norm ? normed : SITE_INNER];

    if (!site->place && may_be_int8(finisher->plan, place))
        site->hessian = (struct hessian){ allocate(hessian_values(place->width), sizeof(float)),
                                          place->width, 0 };
    assert(!site->place || site->place == place);
    site->place = place;
    return site;
}

/* FP8 is left for the stream to round. A router may have to stay F32. */
static enum dtype dtype_for(const struct finisher *finisher, const struct site *input,
                            const struct module *module)
{
    for (size_t i = 0; input->schemes && i < input->place->consumer_count; i++)
        if (input->place->consumers[i] == module && is_int8(input->schemes[i]))
            return DTYPE_I8;
    return module->linear->role == ROLE_ROUTER ? DTYPE_F32 : finisher->plan->dtype;
}

/* `output` is the site that the linear's rows make, or NULL. */
static int finish_linear(struct finisher *finisher, const struct module *module,
                         const struct site *input, const struct site *output, enum space space,
                         struct error *err)
{
    struct rework rework = { .module = module,
                             .dtype = dtype_for(finisher, input, module),
                             .input = input,
                             .rotation = rotation_of(finisher->refiner.bases, space) };

    if (output) {
        rework.divisors = output->divisors;
        rework.map = output->place->map;
    }
    return rework_linear(&finisher->shop, &rework, err);
}

static int finish_mlp(struct finisher *finisher, const struct mlp *mlp, const struct site *inner,
                      struct error *err)
{
    const struct site *input = &finisher->sites[SITE_INPUT];

    bool failed = finish_linear(finisher, &mlp->gate, input, NULL, SPACE_FIXED, err) ||
                  finish_linear(finisher, &mlp->up, input, inner, SPACE_FIXED, err) ||
                  finish_linear(finisher, &mlp->down, inner, NULL, SPACE_STREAM, err);
    return failed ? -1 : 0;
}

static int finish_attention(struct finisher *finisher, const struct attention *attention,
                            struct error *err)
{
    const struct site *input = &finisher->sites[SITE_INPUT],
                      *latent = &finisher->sites[SITE_LATENT],
                      *mixed = &finisher->sites[SITE_INNER];
    bool is_latent = attention->kv_b.linear != NULL;

    bool failed =
        (attention->q_latent &&
         finish_linear(finisher, &attention->q_a, input, NULL, SPACE_QUERY_LATENT, err)) ||
        finish_linear(finisher, &attention->q, attention->q_latent ? latent : input, NULL,
                      SPACE_FIXED, err) ||
        finish_linear(finisher, is_latent ? &attention->kv_a : &attention->k, input, NULL,
                      SPACE_FIXED, err) ||
        finish_linear(finisher, mixed->place->module, is_latent ? &(struct site){ 0 } : input,
                      mixed, SPACE_VALUES, err) ||
        finish_linear(finisher, &attention->o, mixed, NULL, SPACE_STREAM, err);
    return failed ? -1 : 0;
}

static void see(struct refiner *refiner, const struct place *place, struct matrix x)
{
    struct finisher *finisher = (struct finisher *)refiner;
    struct site *site = site_of(finisher, place);

    if (site->hessian.values)
        hessian_add(&site->hessian, x, finisher->shop.team->size);
}

/* Drops the Hessian where it would do no good. */
static void factor(struct finisher *finisher, struct site *site, const struct search_result *found)
{
    const struct team *team = finisher->shop.team;
    bool is_wanted = site->hessian.values && site->divisors && found->is_searched;

    if (is_wanted &&
        hessian_factor(&site->hessian, site->divisors, team->size, team->workers[0].scratch))
        return;
    if (is_wanted)
        report_warning(finisher->reporter,
                       "%s: its inputs are too alike for GPTQ at any damping, so the layers that "
                       "read them are only rounded; more varied --calib text may help",
                       site->place->name);
    free(site->hessian.values);
    site->hessian.values = NULL;
}

static int finish_place(struct refiner *refiner, const struct place *place,
                        const struct search_result *found, struct error *err)
{
    struct finisher *finisher = (struct finisher *)refiner;
    struct site *site = site_of(finisher, place);
    const struct outcome *outcomes = found->summary.outcomes[1];
    enum goal goal = goal_at(finisher->plan, place, outcomes);

    site->schemes = allocate(place->consumer_count, sizeof *site->schemes);
    for (size_t i = 0; i < place->consumer_count; i++)
        site->schemes[i] = decide_at(finisher->plan, place->consumers[i], outcomes).scheme;
    if (goal != GOAL_COUNT)
        site->divisors = memcpy(allocate_floats(place->width), row_of(found->divisors, goal),
                                place->width * sizeof(float));
    factor(finisher, site, found);
    if (basis_open(&site->basis, refiner->bases, place, &finisher->shop.team->workers[0].reader,
                   err) ||
        (place->norm && rework_norm(&finisher->shop, site, err)) ||
        (place->mlp && finish_mlp(finisher, place->mlp, site, err)))
        return -1;
    if (place->mlp)
        site_close(site);
    return 0;
}

static int finish_block(struct refiner *refiner, const struct block *block, struct error *err)
{
    struct finisher *finisher = (struct finisher *)refiner;
    int status = 0;

    if (block->kind == BLOCK_ATTENTION)
        status = finish_attention(finisher, &block->attention, err);
    else if (block->kind == BLOCK_EXPERTS)
        status = finish_linear(finisher, &block->experts.router, &finisher->sites[SITE_INPUT], NULL,
                               SPACE_FIXED, err);
    for (size_t i = 0; i < OPEN_SITES; i++)
        site_close(&finisher->sites[i]);
    return status;
}

/* The embedding, the final norm and the head. */
static int turn_ends(struct finisher *finisher, const struct rotation *rotation, struct error *err)
{
    const struct model *model = finisher->model;
    size_t hidden = model->architecture.hidden;
    struct workshop *shop = &finisher->shop;
    struct place last = { .width = hidden,
                          .space = SPACE_STREAM,
                          .norm = &model->final_norm,
                          .map = { hidden, 0, hidden } };
    struct site entry = { .basis = { rotation, NULL } }, exit = { .place = &last };
    struct rework embedding = { .module = &model->embedding,
                                .dtype = finisher->plan->dtype,
                                .input = &entry };
    struct rework head = {
        .module = &model->head, .key = HEAD_WEIGHT, .dtype = finisher->plan->dtype, .input = &exit
    };

    bool failed = basis_open(&exit.basis, finisher->refiner.bases, &last,
                             &shop->team->workers[0].reader, err) ||
                  rework_linear(shop, &embedding, err) || rework_norm(shop, &exit, err) ||
                  rework_linear(shop, &head, err);
    site_close(&exit);
    return failed ? -1 : 0;
}

static int begin(struct refiner *refiner, const struct team *team, struct work_writer *work,
                 struct error *err)
{
    struct finisher *finisher = (struct finisher *)refiner;
    struct workshop *shop = &finisher->shop;
    const struct rotation *rotation = rotation_of(refiner->bases, SPACE_STREAM);

    shop->team = team;
    shop->precision = precision_of(finisher->plan);
    shop->capacity = largest_layer(finisher->model);
    shop->values = allocate_floats(shop->capacity);
    shop->bytes = allocate(shop->capacity, 2);
    shop->writer = work;
    return rotation && !work->size ? turn_ends(finisher, rotation, err) : 0;
}

struct finisher finisher_make(const struct model *model, const struct bases *bases,
                              const struct plan *plan, const char *path, struct reporter *reporter)
{
    return (struct finisher){ .refiner = { bases, path, begin, see, finish_place, finish_block },
                              .model = model,
                              .plan = plan,
                              .reporter = reporter };
}

void finisher_free(struct finisher *finisher)
{
    for (size_t i = 0; i < OPEN_SITES; i++)
        site_close(&finisher->sites[i]);
    free(finisher->shop.values);
    free(finisher->shop.bytes);
}
