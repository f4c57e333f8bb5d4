/* The calibration loop. calibrate_sublayer() is its body, and the steps with a star are for
 * --method best only.
 *
 *     for each batch:         out = block(norm(states))         [tokens, hidden]
 *                             gather each linear input x        [tokens, width]
 *                             states += out
 *     for each linear input:  search its divisors               [width]
 *   * for each linear:        rotate, fold and encode W         [rows, width]
 *     for each routed expert: the same, over its own tokens */
#include "src/calibrate/calibrate.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "quant/layer_math.h"
#include "src/calibrate/cache_peaks.h"
#include "src/calibrate/encode.h"
#include "src/calibrate/mtp_input.h"
#include "src/calibrate/probes.h"
#include "src/calibrate/saver.h"

struct calibrator {
    const struct calibration_setup *setup;
    bool is_best;
    struct rotations rotations; /* the setup's, and then those of the MTP layer; else zeroed */
    struct arena arena;
    struct forward forward;
    struct states states;
    bool *is_sink;                     /* for each token: whether it begins its sample */
    struct input_stats *stats;         /* for each of the model's inputs */
    struct sensitivity *sensitivities; /* for each of its groups */
    struct cache_peaks cache;
    struct statistics_writer writer;
    struct weight_encoder encoder;
    const char *resume_path;
    bool had_resume_point; /* when this run began */
};

/* ---- Gather ---- */

struct rotating {
    const struct team *team;
    const struct rotations *rotations;
    const struct activations *activations;
};

/* The norm's weight moves into the consumers, so a normed input is taken without it. */
static void rotate_token(void *context, size_t row)
{
    const struct rotating *job = context;
    const struct activations *activations = job->activations;
    const struct linear_input *input = activations->input;
    const float *scales = input->space == SPACE_STREAM ? job->rotations->stream_scales : NULL;
    float *values = row_of(activations->x, row);
    size_t width = activations->x.cols;

    if (scales)
        multiply_each(values, row_of(activations->unnormed, row), scales, width);
    if (is_normed(input))
        rms_norm(values, scales ? values : row_of(activations->unnormed, row), NULL, width,
                 (float)activations->epsilon);
    rotate_runs(rotation_of(job->rotations, input->space), values, width,
                team_worker(job->team)->scratch);
}

/* `in` is a column of weights. */
static void weigh_token(void *context, size_t row)
{
    const struct row_job *job = context;

    scale_all(row_of(job->out, row), job->out.cols, sqrtf(*row_of(job->in, row)));
}

/* Takes in each input x, [tokens, width], of the pass's last run; this changes x. */
static void gather(struct calibrator *calibrator, const struct pass *pass)
{
    for (size_t i = 0; i < pass->activation_count; i++) {
        const struct activations *activations = &pass->activations[i];
        const struct linear_input *input = activations->input;
        struct input_stats *stats = &calibrator->stats[input->index];
        struct matrix x = activations->x;

        if (!stats->values)
            stats->weigher.sink_weight =
                sink_weight_at(input, calibrator->sensitivities, calibrator->setup->samples,
                               calibrator->setup->rotations != NULL);
        float *weights = weigh_tokens(&stats->weigher, pass, activations,
                                      calibrator->forward.energies, calibrator->is_sink);
        if (rotation_of(&calibrator->rotations, input->space)) /* x = x R^T */
            parallel_for_rows(
                pass->team.size, x.rows, rotate_token,
                &(struct rotating){ &pass->team, &calibrator->rotations, activations });
        input_stats_add(stats, pass, x, weights, calibrator->is_sink);
        if (calibrator->is_best) { /* H += x^T diag(weights) x, [width, width] */
            weigh_sinks_in_full(&stats->weigher, pass, calibrator->is_sink, weights, x.rows);
            pass_for_rows(pass, weigh_token,
                          (struct row_job){ x, .in = matrix_of(weights, x.rows, 1) });
            encoder_add_activations(&calibrator->encoder, pass, input, x);
        }
        free(weights);
    }
}

/* ---- Search, transform and encode ---- */

static int search_input(struct calibrator *calibrator, const struct pass *pass,
                        const struct linear_input *input, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct input_stats *stats = &calibrator->stats[input->index];
    struct search_result found;

    if (stats->has_nan || !isfinite(pass->peak))
        return refuse(
            err,
            "%s: NaN or infinity appears at %s, so a weight there or just before it is "
            "damaged; if the files' checksums are the publisher's, the release itself is faulty",
            setup->model->checkpoint->path, input->name);
    if (search_divisors(input, stats, calibrator->encoder.rotations, pass, &found, err) ||
        statistics_write_input(&calibrator->writer, input, &found.summary, found.divisors, err))
        return -1;
    if (!calibrator->is_best)
        return 0;
    return encoder_settle_input(&calibrator->encoder, pass, input, &found, err);
}

/* The input that a block makes itself, and that this linear is the first to read; or NULL. */
static const struct linear_input *inner_input_of(const struct module *module)
{
    const struct linear_input *input = module->input;

    return input && module->part->reads != BLOCK_INPUT && input->consumers[0] == module ? input
                                                                                        : NULL;
}

/* For a block that has seen all of its tokens, and whose own input has been searched. */
static int finish_block(struct calibrator *calibrator, const struct pass *pass,
                        const struct block *block, struct error *err)
{
    const struct module *modules = block->modules;

    for (size_t i = 0; i < block->kind->part_count; i++)
        if (inner_input_of(&modules[i]) && search_input(calibrator, pass, modules[i].input, err))
            return -1;
    if (calibrator->is_best && encode_block(&calibrator->encoder, pass, block, err))
        return -1;
    for (size_t i = 0; i < block->kind->part_count; i++)
        if (inner_input_of(&modules[i]))
            transform_free(&calibrator->encoder.transforms[modules[i].input->index]);
    return 0;
}

/* ---- The loop ---- */

static int calibrate_expert(void *context, struct pass *pass, size_t expert, struct error *err)
{
    struct calibrator *calibrator = context;
    struct forward *forward = &calibrator->forward;

    for (size_t batch = 0; batch < forward_expert_batches(forward, expert); batch++) {
        if (forward_run_expert(forward, pass, expert, batch, err))
            return -1;
        gather(calibrator, pass);
        if (forward_add_output(forward, pass, err))
            return -1;
    }
    return finish_block(calibrator, pass, &pass->sublayer->experts[expert], err);
}

/* states += block(norm(states)), [tokens, hidden], by the source's own weights: so each sublayer
 * gets the inputs of the unquantized model. */
static int calibrate_sublayer(struct calibrator *calibrator, const struct sublayer *sublayer,
                              struct error *err)
{
    struct forward *forward = &calibrator->forward;
    struct pass *pass = &forward->pass;
    const struct linear_input *input = sublayer->norm.output;
    const struct block *shared = &sublayer->shared_expert;

    for (size_t i = 0; i < forward->batches.count; i++) {
        if (forward_run_batch(forward, &forward->batches.items[i], err))
            return -1;
        gather(calibrator, pass);
        if (forward_add_output(forward, pass, err))
            return -1;
    }
    if (search_input(calibrator, pass, input, err) ||
        encode_connection(&calibrator->encoder, pass, &sublayer->connection, err) ||
        finish_block(calibrator, pass, &sublayer->block, err) ||
        (shared->kind && finish_block(calibrator, pass, shared, err)) ||
        forward_each_expert(forward, calibrate_expert, calibrator, err))
        return -1;
    transform_free(&calibrator->encoder.transforms[input->index]);
    return statistics_write_peaks(&calibrator->writer, sublayer, pass->peak,
                                  calibrator->cache.values, err);
}

/* A rotated model gives its MTP layer the same states under any server. So the layer is made to
 * compute what the source's does under the target's. */
static int enter_mtp_layer(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    const struct model *model = setup->model;
    struct pass *pass = &calibrator->forward.pass;
    size_t hidden = model->architecture.hidden;
    struct mtp_means means = { 0, arena_allocate(&calibrator->arena, hidden, sizeof(double)) };
    float *scales = arena_allocate(&calibrator->arena, hidden, sizeof *scales), level;

    if (!rotation_of(&calibrator->rotations, SPACE_STREAM))
        return mtp_make_input(&calibrator->forward, model, FEED_BY_TURNS, &calibrator->states,
                              &means, err);
    bool is_normed = !server_of(&calibrator->encoder.policy->target)->drafts_from_unnormed_states;

    if (mtp_make_input(&calibrator->forward, model, is_normed ? FEED_NORMED : FEED_UNNORMED,
                       &calibrator->states, &means, err) ||
        find_stream_scales(model, means.energies, &team_worker(&pass->team)->reader, scales, &level,
                           err))
        return -1;
    calibrator->rotations.stream_scales = scales;
    return encode_mtp_ends(&calibrator->encoder, pass, is_normed ? (float)means.inverse_rms : 0,
                           level, err);
}

static int calibrate_layer(struct calibrator *calibrator, size_t layer, struct error *err)
{
    const struct model *model = calibrator->setup->model;
    struct states *states = &calibrator->states;
    bool failed = layer == model->architecture.depth && enter_mtp_layer(calibrator, err);

    for (size_t which = 0; which < SUBLAYERS_PER_LAYER && !failed; which++) {
        const struct sublayer *sublayer = &model->sublayers[SUBLAYERS_PER_LAYER * layer + which];
        failed =
            forward_begin(&calibrator->forward, model, sublayer, states, states->tokens, err) ||
            calibrate_sublayer(calibrator, sublayer, err);
        forward_end(&calibrator->forward);
        cache_peaks_clear(&calibrator->cache);
    }
    return failed ? -1 : 0;
}

/* ---- Stopping and resuming ---- */

/* The first file that an earlier run cannot be continued from, or NULL. */
static const char *find_unusable(const struct calibrator *calibrator, struct resume_point point)
{
    const struct model *model = calibrator->setup->model;
    const struct statistics_writer *writer = &calibrator->writer;

    if (!writer->is_kept)
        return writer->partial_path;
    if (!point.sublayers || point.sublayers >= calibrated_sublayers(model))
        return calibrator->resume_path;
    if (!statistics_has_sublayers(writer, model, point.sublayers))
        return writer->partial_path;
    if (calibrator->is_best && work_file_size(calibrator->setup->work_path) < point.work.size)
        return calibrator->setup->work_path;
    return NULL;
}

static int begin_encoding(struct calibrator *calibrator, struct error *err)
{
    struct weight_encoder *encoder = &calibrator->encoder;
    const struct pass *pass = &calibrator->forward.pass;

    if (encode_ends(encoder, pass, err))
        return -1;
    return encode_connection(encoder, pass, &encoder->model->head_connection, err);
}

/* Returns the first layer that is still to be run, with the states and the work file ready for it.
 */
static ssize_t resume_or_begin(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct resume_point point =
        resume_point_load(calibrator->resume_path, &setup->provenance, &calibrator->states,
                          forward_spare_rows(&calibrator->forward, &calibrator->states));
    const char *unusable = find_unusable(calibrator, point);

    if (unusable && calibrator->had_resume_point)
        report_note(setup->reporter,
                    "starting the calibration again: %s is lost, damaged, or from another "
                    "calibration or another version of requant",
                    unusable);
    if (unusable)
        point = (struct resume_point){ 0 };
    size_t layers = point.sublayers / SUBLAYERS_PER_LAYER;
    if (layers)
        report_note(setup->reporter,
                    "continuing an earlier calibration, which finished %zu of %zu layers", layers,
                    calibrated_sublayers(setup->model) / SUBLAYERS_PER_LAYER);
    else if (remove_file(calibrator->resume_path, err) ||
             forward_embed(&calibrator->forward, setup->model, &calibrator->states, err))
        return -1;
    if (calibrator->is_best &&
        (work_writer_open(&calibrator->encoder.work, setup->work_path, point.work, err) ||
         (!layers && begin_encoding(calibrator, err))))
        return -1;
    return (ssize_t)layers;
}

static int calibrate_layers(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    ssize_t first = resume_or_begin(calibrator, err);

    if (first < 0)
        return -1;
    struct progress progress = { "calibrating", "layers", first,
                                 calibrated_sublayers(setup->model) / SUBLAYERS_PER_LAYER };
    struct saver saver = { setup, calibrator->resume_path, &calibrator->writer,
                           calibrator->is_best ? &calibrator->encoder.work : NULL,
                           .last_time = host_seconds() };
    bool failed = false;

    setup->reporter->progress(setup->reporter, &progress);
    while (progress.done < progress.total && !failed) {
        failed =
            calibrate_layer(calibrator, progress.done++, err) ||
            (progress.done < progress.total &&
             saver_offer(&saver, progress.done, &calibrator->forward, &calibrator->states, err));
        if (!failed)
            setup->reporter->progress(setup->reporter, &progress);
    }
    if (saver_finish(&saver, err) || failed)
        return -1;
    return calibrator->is_best ? work_writer_finish(&calibrator->encoder.work, err) : 0;
}

/* ---- Setting up ---- */

static void calibrator_open(struct calibrator *calibrator, const struct calibration_setup *setup)
{
    struct arena *arena = &calibrator->arena;
    const struct sample_set *samples = setup->samples;
    size_t inputs = setup->model->inputs.count;

    *calibrator = (struct calibrator){
        .setup = setup,
        .is_best = setup->rotations != NULL,
        .encoder = { setup->model, .reporter = setup->reporter,
                     .packs_factors = setup->packs_factors },
    };
    if (setup->rotations) {
        calibrator->rotations = *setup->rotations;
        calibrator->encoder.rotations = &calibrator->rotations;
    }
    calibrator->forward = forward_make(calibration_size_of(setup, setup->workers, setup->lanes),
                                       samples, setup->workers, setup->kernels);
    calibrator->forward.spill_folder = setup->spill_folder;
    calibrator->is_sink = arena_allocate(arena, samples->ids.count, sizeof(bool));
    calibrator->stats = arena_allocate(arena, inputs, sizeof(struct input_stats));
    calibrator->encoder.transforms = arena_allocate(arena, inputs, sizeof(struct transform));
    calibrator->resume_path = arena_printf(arena, "%s" RESUME_SUFFIX, setup->path);
    calibrator->had_resume_point = path_exists(calibrator->resume_path);
    calibrator->sensitivities =
        arena_allocate(arena, setup->model->groups.count, sizeof(struct sensitivity));
    calibrator->cache.rotations = &calibrator->rotations;
    for (size_t i = 0; i < samples->all.count; i++)
        calibrator->is_sink[samples->all.items[i].first] = true;
}

/* Layers that an earlier run finished go with the sensitivities that it found. */
static int find_sensitivities(struct calibrator *calibrator, struct error *err)
{
    struct statistics_writer *writer = &calibrator->writer;

    if (writer->is_kept && statistics_reread_sensitivities(writer, calibrator->sensitivities))
        return 0;
    writer->is_kept = false;
    if ((calibrator->had_resume_point && remove_file(calibrator->resume_path, err)) ||
        probes_measure(calibrator->setup, &calibrator->forward, calibrator->sensitivities, err))
        return -1;
    return statistics_write_sensitivities(writer, calibrator->sensitivities, err);
}

static int settle_policy(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct table by_group = { 0 };

    for (size_t i = 0; i < setup->model->groups.count; i++)
        table_add(&by_group, setup->model->groups.items[i], &calibrator->sensitivities[i]);
    calibrator->encoder.policy = setup->policy_for(setup->context, &by_group, err);
    table_free(&by_group);
    return calibrator->encoder.policy ? 0 : -1;
}

static int open_states(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct forward *forward = &calibrator->forward;

    /* Not for the probes: BF16's error in a sink token's huge values would drown their noise. */
    forward->pass.gemm = gemm_for(setup->provenance.precision);
    forward->pass.measures_peak = true;
    forward->pass.observe_cache = cache_peaks_add;
    forward->pass.observer = &calibrator->cache;
    return forward_open_states(forward, &calibrator->states,
                               state_width(&setup->model->architecture), err);
}

static void calibrator_close(struct calibrator *calibrator)
{
    for (size_t i = 0; i < calibrator->setup->model->inputs.count; i++) {
        input_stats_free(&calibrator->stats[i]);
        transform_free(&calibrator->encoder.transforms[i]);
    }
    statistics_writer_close(&calibrator->writer);
    work_writer_close(&calibrator->encoder.work);
    states_close(&calibrator->states);
    forward_free(&calibrator->forward);
    arena_free(&calibrator->arena);
}

int calibration_run(const struct calibration_setup *setup, struct error *err)
{
    const struct model *model = setup->model;
    struct calibrator calibrator;

    calibrator_open(&calibrator, setup);
    bool failed =
        statistics_create(&calibrator.writer, setup->path, model, &setup->provenance, err) ||
        find_sensitivities(&calibrator, err) ||
        (calibrator.is_best && settle_policy(&calibrator, err)) || open_states(&calibrator, err) ||
        calibrate_layers(&calibrator, err) || checkpoint_check_unchanged(model->checkpoint, err) ||
        statistics_commit(&calibrator.writer, err);

    /* What bad input has left is of no use to a later run. */
    if (failed && err->blame == BLAME_INPUT)
        calibrator.writer.is_kept = false;
    if (failed && calibrator.encoder.work.path && !calibrator.writer.is_kept)
        unlink(calibrator.encoder.work.path);
    calibrator_close(&calibrator);

    return failed ? -1 : 0;
}
