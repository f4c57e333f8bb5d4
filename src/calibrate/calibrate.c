#include "src/calibrate/calibrate.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "src/calibrate/search.h"

/* A block has at most this many places being tallied at once. */
enum { OPEN_TALLIES = 4, EXTRA_LEADERS = 128, OPENER_REPEATS = 16 };

struct calibrator {
    struct observer observer; /* first, so that its callbacks find the rest */
    const struct calibration *calibration;
    struct forward forward;
    struct states states;
    struct statistics_writer writer;
    bool *is_leader; /* for each token */
    struct tally tallies[OPEN_TALLIES];
    float peak; /* in the current block */
};

void calibration_add_leaders(struct sample_set *samples)
{
    size_t tokens = samples->ids.count;

    /* Most requests begin with an opener, so each counts many times. */
    for (size_t i = 0; i < samples->opener_count * OPENER_REPEATS; i++)
        samples_add(samples, &samples->openers[i / OPENER_REPEATS], 1);
    for (uint64_t i = samples->opener_count * OPENER_REPEATS; i < EXTRA_LEADERS; i++) {
        uint32_t id = samples->ids.items[XXH3_64bits(&i, sizeof i) % tokens];
        samples_add(samples, &id, 1);
    }
}

static size_t widest_place(const struct model *model)
{
    size_t widest = 0;

    for (size_t i = 0; i < model->places.count; i++)
        widest = MAX(widest, model->places.items[i]->width);
    return widest;
}

/* The search borrows the forward pass's pool, which is idle when a place is finished. */
static struct forward_size size_with_search(const struct model *model,
                                            const struct sample_set *samples, unsigned workers)
{
    struct forward_size size = forward_size_of(model, samples);

    size.pool_values = MAX(size.pool_values, search_scratch(widest_place(model), workers));
    return size;
}

struct run_cost calibration_cost_of(const struct model *model, const struct sample_set *samples)
{
    enum { SEARCH_PRODUCTS = 24 * 384 * KEPT_TOKENS }; /* for each channel, about */
    const struct architecture *sizes = &model->architecture;
    struct forward_size size = size_with_search(model, samples, 0);
    size_t tallied = tally_values(sizes->hidden + sizes->q_rank + widest_place(model));
    double products = (double)model_active_parameters(model) * (double)samples->ids.count;

    for (size_t i = 0; i < model->places.count; i++)
        products += (double)SEARCH_PRODUCTS * (double)model->places.items[i]->width;
    for (size_t i = 0; i < samples->all.count; i++)
        products += pow((double)samples->all.items[i].length, 2) *
                    (double)(sizes->depth * sizes->heads * sizes->head_width);
    return (struct run_cost){
        .fixed_bytes = forward_fixed_bytes(size) + tallied * sizeof(float) +
                       8 * samples->ids.count + KIB * model->places.count,
        .worker_bytes =
            team_worker_bytes(size.scratch_values + search_scratch(0, 1) - search_scratch(0, 0)),
        .state_bytes = samples->ids.count * sizes->hidden * sizeof(float) + size.normed_bytes,
        .operations = 2 * products,
    };
}

static struct tally *tally_of(struct calibrator *calibrator, const struct place *place)
{
    struct tally *unused = calibrator->tallies;

    for (struct tally *tally = calibrator->tallies; tally < calibrator->tallies + OPEN_TALLIES;
         tally++) {
        if (tally->place == place)
            return tally;
        if (!tally->place)
            unused = tally;
    }
    *unused = tally_start(place);
    return unused;
}

static void see(struct observer *observer, const struct place *place, struct matrix x,
                const uint32_t *tokens)
{
    struct calibrator *calibrator = (struct calibrator *)observer;

    tally_add(tally_of(calibrator, place), x, tokens, calibrator->is_leader,
              calibrator->forward.team.size);
}

static void see_output(struct observer *observer, struct matrix values)
{
    struct calibrator *calibrator = (struct calibrator *)observer;
    const struct kernels *kernels = calibrator->calibration->kernels;
    float peak = calibrator->peak;

#pragma omp parallel for reduction(max : peak) num_threads(calibrator->forward.team.size)
    for (size_t row = 0; row < values.rows; row++) {
        float most = kernels->max_magnitude(row_of(values, row), values.cols);
        peak = isnan(most) ? INFINITY : fmaxf(peak, most);
    }
    calibrator->peak = peak;
}

static int not_finite(const struct calibrator *calibrator, const char *where, struct error *err)
{
    return refuse(err,
                  "%s: NaN or infinity appears at %s, so a weight there or just before it is "
                  "damaged; download the model again",
                  calibrator->calibration->model->checkpoint->path, where);
}

static int finish(struct observer *observer, const struct place *place, struct error *err)
{
    struct calibrator *calibrator = (struct calibrator *)observer;
    struct tally *tally = tally_of(calibrator, place);
    struct place_summary summary;
    struct matrix divisors;

    if (!tally->is_finite || !isfinite(calibrator->peak))
        return not_finite(calibrator, place->name, err);
    if (search_place(tally, &calibrator->forward.team, calibrator->forward.pool, &summary,
                     &divisors, err))
        return -1;
    tally_end(tally);
    return statistics_write_place(&calibrator->writer, place, &summary, divisors, err);
}

static int run_blocks(struct calibrator *calibrator, struct error *err)
{
    const struct model *model = calibrator->calibration->model;
    struct reporter *reporter = calibrator->calibration->reporter;
    struct forward *forward = &calibrator->forward;
    struct progress progress = { "calibrating", "layers", 0, model->architecture.depth };

    reporter->progress(reporter, &progress);
    if (forward_embed(forward, model, &calibrator->states, err))
        return -1;
    for (const struct block *block = model->blocks; block < model->blocks + model->block_count;
         block++) {
        calibrator->peak = 0;
        if (forward_block(forward, model, block, forward->batches.items, forward->batches.count,
                          &calibrator->states, err) ||
            statistics_write_peak(&calibrator->writer, block, calibrator->peak, err))
            return -1;
        progress.done += block->kind != BLOCK_ATTENTION;
        if (block->kind != BLOCK_ATTENTION)
            reporter->progress(reporter, &progress);
    }
    return 0;
}

int calibration_run(const struct calibration *calibration, struct error *err)
{
    const struct model *model = calibration->model;
    const struct sample_set *samples = calibration->samples;
    struct calibrator calibrator = {
        .observer = { see, finish, see_output },
        .calibration = calibration,
        .forward = forward_make(size_with_search(model, samples, calibration->workers), samples,
                                calibration->workers, calibration->kernels),
        .is_leader = allocate(samples->ids.count, sizeof(bool)),
    };

    calibrator.forward.observer = &calibrator.observer;
    calibrator.forward.spill_folder = calibration->spill_folder;
    for (size_t i = 0; i < samples->all.count; i++)
        calibrator.is_leader[samples->all.items[i].first] = true;
    bool failed = statistics_create(&calibrator.writer, calibration->path, model,
                                    &calibration->provenance, err) ||
                  states_open(&calibrator.states, samples->ids.count, model->architecture.hidden,
                              calibration->spill_folder, err) ||
                  run_blocks(&calibrator, err) ||
                  checkpoint_check_unchanged(model->checkpoint, err) ||
                  statistics_commit(&calibrator.writer, err);

    for (size_t i = 0; i < OPEN_TALLIES; i++)
        tally_end(&calibrator.tallies[i]);
    statistics_writer_close(&calibrator.writer);
    states_close(&calibrator.states);
    forward_free(&calibrator.forward);
    free(calibrator.is_leader);
    return failed ? -1 : 0;
}
