#include "src/calibrate/calibrate.h"

#include <math.h>
#include <unistd.h>

#include "src/calibrate/bookmark.h"
#include "src/calibrate/watcher.h"

struct calibrator {
    const struct calibration *calibration;
    struct refiner *refiner; /* or NULL */
    struct forward forward;
    struct watcher watcher;
    struct states states;
    struct statistics_writer writer;
    struct work_writer work; /* the refiner's */
    const char *bookmark_path;
    bool had_bookmark; /* when this run began */
};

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
                       (16 + SPILLED_BYTES_PER_TOKEN) * samples->ids.count +
                       KIB * model->places.count,
        .worker_bytes =
            team_worker_bytes(size.scratch_values + search_scratch(0, 1) - search_scratch(0, 0)),
        .state_bytes = samples->ids.count * sizes->hidden * sizeof(float) + size.normed_bytes,
        .operations = 2 * products,
    };
}

/* The pool is idle between layers. */
static struct matrix spare_rows(const struct calibrator *calibrator)
{
    const struct forward *forward = &calibrator->forward;
    return matrix_of(forward->pool, forward->batch_tokens, calibrator->states.width);
}

/* The first file that an earlier run cannot be continued from, or NULL. */
static const char *find_unusable(const struct calibrator *calibrator, struct bookmark mark)
{
    const struct model *model = calibrator->calibration->model;
    const struct statistics_writer *writer = &calibrator->writer;
    const struct refiner *refiner = calibrator->refiner;

    if (!writer->is_kept)
        return writer->partial_path;
    if (!mark.blocks || mark.blocks >= model->block_count)
        return calibrator->bookmark_path;
    if (!statistics_has_blocks(writer, model, mark.blocks))
        return writer->partial_path;
    if (refiner && work_file_size(refiner->work_path) < mark.work.size)
        return refiner->work_path;
    return NULL;
}

/* Returns the first block that is still to be run, with the states and the work file ready for it.
 */
static ssize_t take_up(struct calibrator *calibrator, struct error *err)
{
    const struct calibration *calibration = calibrator->calibration;
    struct refiner *refiner = calibrator->refiner;
    struct bookmark mark = bookmark_load(calibrator->bookmark_path, &calibration->provenance,
                                         &calibrator->states, spare_rows(calibrator));
    const char *unusable = find_unusable(calibrator, mark);

    if (unusable && calibrator->had_bookmark)
        report_note(calibration->reporter,
                    "starting the calibration again: %s is lost, damaged, or from another "
                    "calibration or another version of requant",
                    unusable);
    if (unusable)
        mark = (struct bookmark){ 0 };
    if (mark.blocks)
        report_note(calibration->reporter,
                    "continuing an earlier calibration, which finished %zu of %zu layers",
                    (size_t)mark.blocks / 2, calibration->model->block_count / 2);
    else if (remove_file(calibrator->bookmark_path, err) ||
             forward_embed(&calibrator->forward, calibration->model, &calibrator->states, err))
        return -1;
    if (refiner && (work_writer_open(&calibrator->work, refiner->work_path, mark.work, err) ||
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
        bookmark_save(
            calibrator->bookmark_path, &calibration->provenance,
            (struct bookmark){ blocks, { calibrator->work.size, calibrator->work.checksum } },
            &calibrator->states, spare_rows(calibrator), err))
        return -1;
    calibrator->writer.is_kept = true;
    return 0;
}

static int run_block(struct calibrator *calibrator, const struct block *block, struct error *err)
{
    struct forward *forward = &calibrator->forward;

    calibrator->watcher.peak = 0;
    if (forward_block(forward, calibrator->calibration->model, block, forward->batches.items,
                      forward->batches.count, &calibrator->states, err) ||
        statistics_write_peak(&calibrator->writer, block, calibrator->watcher.peak, err))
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
        .calibration = calibration,
        .refiner = calibration->refiner,
        .forward = forward_make(size_with_search(model, samples, calibration->workers), samples,
                                calibration->workers, calibration->kernels),
    };

    calibrator.had_bookmark = path_exists(calibrator.bookmark_path);
    calibrator.watcher = watcher_make(calibration, &calibrator.forward, &calibrator.writer);
    calibrator.forward.observer = &calibrator.watcher.observer;
    calibrator.forward.spill_folder = calibration->spill_folder;

    bool failed = statistics_create(&calibrator.writer, calibration->path, model,
                                    &calibration->provenance, err) ||
                  states_open(&calibrator.states, samples->ids.count, model->architecture.hidden,
                              calibration->spill_folder, err) ||
                  run_layers(&calibrator, err) ||
                  checkpoint_check_unchanged(model->checkpoint, err) ||
                  statistics_commit(&calibrator.writer, err);

    watcher_free(&calibrator.watcher);
    calibrator.writer.is_kept &= !failed || err->blame != BLAME_INPUT;
    if (failed && calibrator.work.path && !calibrator.writer.is_kept)
        unlink(calibrator.work.path);
    statistics_writer_close(&calibrator.writer);
    work_writer_close(&calibrator.work);
    arena_free(&arena);
    states_close(&calibrator.states);
    forward_free(&calibrator.forward);

    return failed ? -1 : 0;
}
