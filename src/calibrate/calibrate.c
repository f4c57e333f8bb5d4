#include "src/calibrate/calibrate.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "quant/layer_math.h"
#include "src/calibrate/bookmark.h"

/* A block has at most this many places being tallied at once. */
enum { OPEN_TALLIES = 4, EXTRA_LEADERS = 128, OPENER_REPEATS = 16, STRANGER_LENGTH = 64 };

struct calibrator {
    struct observer observer; /* first, so that its callbacks find the rest */
    const struct calibration *calibration;
    struct refiner *refiner;
    const struct bases *bases; /* the refiner's */
    struct forward forward;
    struct states states;
    struct statistics_writer writer;
    struct work_writer work; /* the refiner's */
    const char *bookmark_path;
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

void calibration_add_strangers(struct sample_set *samples, uint64_t vocabulary)
{
    size_t tokens = samples->ids.count;
    uint32_t ids[STRANGER_LENGTH];

    for (uint64_t n = 0; n < tokens / 4 / STRANGER_LENGTH * STRANGER_LENGTH; n++) {
        uint64_t random = XXH3_64bits(&n, sizeof n), at = n % STRANGER_LENGTH;
        double share = (double)(random >> 11) * 0x1p-53;
        /* Tokenizers number the commoner tokens first. The leader is a usual one. */
        ids[at] = at ? (uint32_t)((double)vocabulary * share * sqrt(share))
                     : samples->ids.items[random % tokens];
        if (at + 1 == STRANGER_LENGTH)
            samples_add(samples, ids, STRANGER_LENGTH);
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
                       16 * samples->ids.count + KIB * model->places.count,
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

static bool wants_bare(struct observer *observer, const struct place *place)
{
    return rotation_of(((struct calibrator *)observer)->bases, place->space) != NULL;
}

static void rotate_rows(const struct team *team, const struct rotation *rotation, struct matrix x)
{
#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++)
        rotate_runs(rotation, row_of(x, row), x.cols, team->workers[omp_get_thread_num()].scratch);
}

/* The next norm divides a token's error by the size of its state. The caller frees the weights. */
static float *weigh_tokens(const struct forward *forward, const struct sighting *sighting)
{
    struct matrix out = sighting->out;
    float *weights = allocate_floats(out.rows);

#pragma omp parallel for num_threads(forward->team.size)
    for (size_t row = 0; row < out.rows; row++)
        weights[row] = 1 / (forward->energies[sighting->tokens[row]] +
                            sum_of_squares(row_of(out, row), out.cols) / (float)out.cols + 1e-20f);
    return weights;
}

static void scale_rows(const struct team *team, struct matrix x, const float *weights)
{
#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++)
        scale_all(row_of(x, row), x.cols, sqrtf(weights[row]));
}

static void see(struct observer *observer, const struct sighting *sighting)
{
    struct calibrator *calibrator = (struct calibrator *)observer;
    const struct team *team = &calibrator->forward.team;
    const struct rotation *rotation = rotation_of(calibrator->bases, sighting->place->space);
    float *weights = sighting->out.values ? weigh_tokens(&calibrator->forward, sighting) : NULL;

    if (rotation)
        rotate_rows(team, rotation, sighting->x);
    tally_add(tally_of(calibrator, sighting->place), sighting->x, weights, sighting->tokens,
              calibrator->is_leader, team->size);
    if (calibrator->refiner && weights)
        scale_rows(team, sighting->x, weights);
    if (calibrator->refiner)
        calibrator->refiner->see(calibrator->refiner, sighting->place, sighting->x);
    free(weights);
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
    struct refiner *refiner = calibrator->refiner;
    struct search_result found;

    if (!tally->is_finite || !isfinite(calibrator->peak))
        return not_finite(calibrator, place->name, err);
    if (search_place(tally, calibrator->bases, &calibrator->forward.team, calibrator->forward.pool,
                     &found, err))
        return -1;
    tally_end(tally);
    if (statistics_write_place(&calibrator->writer, place, &found.summary, found.divisors, err))
        return -1;
    return refiner ? refiner->finish_place(refiner, place, &found, err) : 0;
}

/* The pool is idle between layers. */
static struct matrix spare_rows(const struct calibrator *calibrator)
{
    const struct forward *forward = &calibrator->forward;
    return matrix_of(forward->pool, forward->batch_tokens, calibrator->states.width);
}

/* Returns the first block that is still to be run, with the states and the work file ready for it.
 */
static ssize_t take_up(struct calibrator *calibrator, struct error *err)
{
    const struct calibration *calibration = calibrator->calibration;
    struct refiner *refiner = calibrator->refiner;
    struct bookmark mark = bookmark_load(calibrator->bookmark_path, &calibration->provenance,
                                         &calibrator->states, spare_rows(calibrator));

    if (mark.blocks > calibration->model->block_count ||
        (refiner && work_file_size(refiner->work_path) < mark.work_bytes))
        mark = (struct bookmark){ 0 };
    if (mark.blocks)
        report_note(calibration->reporter,
                    "continuing an earlier calibration, which finished %zu of %zu layers",
                    (size_t)mark.blocks / 2, calibration->model->block_count / 2);
    else if (remove_file(calibrator->bookmark_path, err) ||
             forward_embed(&calibrator->forward, calibration->model, &calibrator->states, err))
        return -1;
    if (refiner && (work_writer_open(&calibrator->work, refiner->work_path, mark.work_bytes, err) ||
                    refiner->begin(refiner, &calibrator->forward.team, &calibrator->work, err)))
        return -1;
    return (ssize_t)mark.blocks;
}

static int save_progress(struct calibrator *calibrator, size_t blocks, struct error *err)
{
    const struct calibration *calibration = calibrator->calibration;

    if (checkpoint_check_unchanged(calibration->model->checkpoint, err) ||
        statistics_sync(&calibrator->writer, err) ||
        (calibrator->refiner && work_writer_sync(&calibrator->work, err)) ||
        bookmark_save(calibrator->bookmark_path, &calibration->provenance,
                      (struct bookmark){ blocks, calibrator->work.size }, &calibrator->states,
                      spare_rows(calibrator), err))
        return -1;
    calibrator->writer.is_kept = true;
    return 0;
}

static int run_block(struct calibrator *calibrator, const struct block *block, struct error *err)
{
    struct forward *forward = &calibrator->forward;

    calibrator->peak = 0;
    if (forward_block(forward, calibrator->calibration->model, block, forward->batches.items,
                      forward->batches.count, &calibrator->states, err) ||
        statistics_write_peak(&calibrator->writer, block, calibrator->peak, err))
        return -1;
    return calibrator->refiner ? calibrator->refiner->finish_block(calibrator->refiner, block, err)
                               : 0;
}

static int run_layers(struct calibrator *calibrator, struct error *err)
{
    const struct model *model = calibrator->calibration->model;
    struct reporter *reporter = calibrator->calibration->reporter;
    ssize_t first = take_up(calibrator, err);

    if (first < 0)
        return -1;
    struct progress progress = { "calibrating", "layers", first / 2, model->architecture.depth };
    reporter->progress(reporter, &progress);
    while (progress.done < progress.total) {
        const struct block *blocks = &model->blocks[2 * progress.done++];
        if (run_block(calibrator, blocks, err) || run_block(calibrator, blocks + 1, err) ||
            (progress.done < progress.total && save_progress(calibrator, 2 * progress.done, err)))
            return -1;
        reporter->progress(reporter, &progress);
    }
    return calibrator->refiner ? work_writer_finish(&calibrator->work, err) : 0;
}

int calibration_run(const struct calibration *calibration, struct error *err)
{
    const struct model *model = calibration->model;
    const struct sample_set *samples = calibration->samples;
    struct arena arena = { 0 };
    struct calibrator calibrator = {
        .bookmark_path = arena_printf(&arena, "%s" BOOKMARK_SUFFIX, calibration->path),
        .observer = { wants_bare, see, finish, see_output },
        .calibration = calibration,
        .refiner = calibration->refiner,
        .bases = calibration->refiner ? calibration->refiner->bases : NULL,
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
                  run_layers(&calibrator, err) ||
                  checkpoint_check_unchanged(model->checkpoint, err) ||
                  statistics_commit(&calibrator.writer, err);

    for (size_t i = 0; i < OPEN_TALLIES; i++)
        tally_end(&calibrator.tallies[i]);
    calibrator.writer.is_kept &= !failed || err->blame != BLAME_INPUT;
    if (failed && calibrator.work.path && !calibrator.writer.is_kept)
        unlink(calibrator.work.path);
    statistics_writer_close(&calibrator.writer);
    work_writer_close(&calibrator.work);
    arena_free(&arena);
    states_close(&calibrator.states);
    forward_free(&calibrator.forward);
    free(calibrator.is_leader);
    return failed ? -1 : 0;
}
