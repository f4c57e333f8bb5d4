#include "src/calibrate/calibrate.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <unistd.h>

#include "quant/layer_math.h"
#include "src/calibrate/encode.h"
#include "src/calibrate/resume_point.h"

struct calibrator {
    const struct calibration_setup *setup;
    bool is_best;
    struct forward forward;
    struct states states;
    bool *is_sink;                     /* for each token: whether it begins its sample */
    struct activation_sample *samples; /* for each of the model's inputs */
    struct statistics_writer writer;
    struct encoder encoder;
    const char *resume_path;
    bool had_resume_point; /* when this run began */
};

/* ---- Gather ---- */

/* The norm's weight moves into the consumers, so a normed input is taken without it. */
static void rotate_activations(const struct team *team, const struct rotation *rotation,
                               const struct activations *activations)
{
    struct matrix x = activations->x;

#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++) {
        if (is_normed(activations->input))
            rms_norm(row_of(x, row), row_of(activations->unnormed, row), NULL, x.cols,
                     (float)activations->epsilon);
        rotate_runs(rotation, row_of(x, row), x.cols, team->workers[omp_get_thread_num()].scratch);
    }
}

/* How much each token's squared error in `out` matters: the next norm divides it by the mean
 * square of the token's state. The caller frees the weights. */
static float *weigh_tokens(const struct pass *pass, const float *energies, struct matrix out)
{
    float *weights = allocate_floats(out.rows);

#pragma omp parallel for num_threads(pass->team.size)
    for (size_t row = 0; row < out.rows; row++) {
        float added = sum_of_squares(row_of(out, row), out.cols) / (float)out.cols;
        weights[row] = 1 / (energies[pass->tokens[row]] + added + 1e-20f);
    }
    return weights;
}

static void scale_rows(const struct team *team, struct matrix x, const float *weights)
{
#pragma omp parallel for num_threads(team->size)
    for (size_t row = 0; row < x.rows; row++)
        scale_all(row_of(x, row), x.cols, sqrtf(weights[row]));
}

/* Takes in each input x, [tokens, width], of the pass's last run; this changes x. */
static void gather(struct calibrator *calibrator, const struct pass *pass)
{
    for (size_t i = 0; i < pass->activation_count; i++) {
        const struct activations *activations = &pass->activations[i];
        const struct linear_input *input = activations->input;
        const struct rotation *rotation = rotation_of(calibrator->setup->rotations, input->space);
        struct matrix x = activations->x;
        float *weights = NULL;

        if (activations->out.values)
            weights = weigh_tokens(pass, calibrator->forward.energies, activations->out);
        if (rotation) /* x = x R^T */
            rotate_activations(&pass->team, rotation, activations);
        activation_sample_add(&calibrator->samples[input->index], pass, x, weights,
                              calibrator->is_sink);
        if (calibrator->is_best) { /* H += x^T diag(weights) x, [width, width] */
            if (weights)
                scale_rows(&pass->team, x, weights);
            encoder_add_activations(&calibrator->encoder, input, x, pass->team.size);
        }
        free(weights);
    }
}

/* ---- Search, transform and encode ---- */

static int search_input(struct calibrator *calibrator, const struct pass *pass,
                        const struct linear_input *input, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct activation_sample *sample = &calibrator->samples[input->index];
    struct search_result found;

    if (sample->has_nan || !isfinite(pass->peak))
        return refuse(
            err,
            "%s: NaN or infinity appears at %s, so a weight there or just before it is "
            "damaged; if the files' checksums are the publisher's, the release itself is faulty",
            setup->model->checkpoint->path, input->name);
    if (search_divisors(input, sample, setup->rotations, pass, &found, err) ||
        statistics_write_input(&calibrator->writer, input, &found.summary, found.divisors, err))
        return -1;
    if (!calibrator->is_best)
        return 0;
    return encoder_settle_input(&calibrator->encoder, pass, input, &found, err);
}

/* For a block that has seen all of its tokens, and whose own input has been searched. */
static int finish_block(struct calibrator *calibrator, const struct pass *pass,
                        const struct block *block, struct error *err)
{
    const struct module *modules = block->modules;

    for (size_t i = 0; i < block->kind->part_count; i++)
        if (modules[i].output && search_input(calibrator, pass, modules[i].output, err))
            return -1;
    if (calibrator->is_best && encode_block(&calibrator->encoder, pass, block, err))
        return -1;
    for (size_t i = 0; i < block->kind->part_count; i++)
        if (modules[i].output)
            transform_free(&calibrator->encoder.transforms[modules[i].output->index]);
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
        finish_block(calibrator, pass, &sublayer->block, err) ||
        (shared->kind && finish_block(calibrator, pass, shared, err)) ||
        forward_each_expert(forward, calibrate_expert, calibrator, err))
        return -1;
    transform_free(&calibrator->encoder.transforms[input->index]);
    return statistics_write_peak(&calibrator->writer, sublayer, pass->peak, err);
}

static int calibrate_layer(struct calibrator *calibrator, size_t layer, struct error *err)
{
    const struct model *model = calibrator->setup->model;
    struct states *states = &calibrator->states;
    bool failed = false;

    for (size_t half = 0; half < SUBLAYERS_PER_LAYER && !failed; half++) {
        const struct sublayer *sublayer = &model->sublayers[SUBLAYERS_PER_LAYER * layer + half];
        failed =
            forward_begin(&calibrator->forward, model, sublayer, states, states->tokens, err) ||
            calibrate_sublayer(calibrator, sublayer, err);
        forward_end(&calibrator->forward);
    }
    return failed ? -1 : 0;
}

/* ---- Stopping and resuming ---- */

/* The pool is idle between layers. */
static struct matrix spare_rows(const struct calibrator *calibrator)
{
    const struct forward *forward = &calibrator->forward;
    return matrix_of(forward->pass.pool, forward->batch_tokens, calibrator->states.width);
}

/* The first file that an earlier run cannot be continued from, or NULL. */
static const char *find_unusable(const struct calibrator *calibrator, struct resume_point point)
{
    const struct model *model = calibrator->setup->model;
    const struct statistics_writer *writer = &calibrator->writer;

    if (!writer->is_kept)
        return writer->partial_path;
    if (!point.sublayers || point.sublayers >= model->sublayer_count)
        return calibrator->resume_path;
    if (!statistics_has_sublayers(writer, model, point.sublayers))
        return writer->partial_path;
    if (calibrator->is_best && work_file_size(calibrator->setup->work_path) < point.work.size)
        return calibrator->setup->work_path;
    return NULL;
}

/* Returns the first layer that is still to be run, with the states and the work file ready for it.
 */
static ssize_t resume_or_begin(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    struct resume_point point = resume_point_load(calibrator->resume_path, &setup->provenance,
                                                  &calibrator->states, spare_rows(calibrator));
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
                    (size_t)setup->model->architecture.depth);
    else if (remove_file(calibrator->resume_path, err) ||
             forward_embed(&calibrator->forward, setup->model, &calibrator->states, err))
        return -1;
    if (calibrator->is_best &&
        (work_writer_open(&calibrator->encoder.work, setup->work_path, point.work, err) ||
         (!layers && encode_ends(&calibrator->encoder, &calibrator->forward.pass, err))))
        return -1;
    return (ssize_t)layers;
}

static int save_progress(struct calibrator *calibrator, size_t layers, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    const struct work_writer *work = &calibrator->encoder.work;
    struct resume_point point = { SUBLAYERS_PER_LAYER * layers, { work->size, work->checksum } };

    if (checkpoint_check_unchanged(setup->model->checkpoint, err) ||
        statistics_sync(&calibrator->writer, err) ||
        (calibrator->is_best && work_writer_sync(work, err)) ||
        resume_point_save(calibrator->resume_path, &setup->provenance, point, &calibrator->states,
                          spare_rows(calibrator), err))
        return -1;
    calibrator->writer.is_kept = true;
    return 0;
}

static int calibrate_layers(struct calibrator *calibrator, struct error *err)
{
    const struct calibration_setup *setup = calibrator->setup;
    ssize_t first = resume_or_begin(calibrator, err);

    if (first < 0)
        return -1;
    struct progress progress = { "calibrating", "layers", first, setup->model->architecture.depth };
    setup->reporter->progress(setup->reporter, &progress);
    while (progress.done < progress.total) {
        if (calibrate_layer(calibrator, progress.done++, err) ||
            (progress.done < progress.total && save_progress(calibrator, progress.done, err)))
            return -1;
        setup->reporter->progress(setup->reporter, &progress);
    }
    return calibrator->is_best ? work_writer_finish(&calibrator->encoder.work, err) : 0;
}

/* ---- Memory and time ---- */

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
static struct forward_size size_of(const struct calibration_setup *setup, unsigned workers,
                                   unsigned experts_at_once)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    struct forward_size size = forward_size_of(model, setup->samples);
    size_t whole = MAX(size.pool_values, search_pool_values(model_widest_input(model), workers));
    size_t expert = MAX(size.expert_pool_values, search_pool_values(sizes->expert_width, 1));

    if (setup->rotations) {
        whole = MAX(whole, encode_pool_values(largest_linear(model)));
        expert = MAX(expert, encode_pool_values(sizes->expert_width * sizes->hidden));
    }
    size.has_parallel_experts = experts_at_once > 1;
    size.pool_values = MAX(whole, experts_at_once * round_up(expert, POOL_ALIGNMENT));
    return size;
}

static size_t input_values(const struct calibration_setup *setup, size_t width)
{
    return activation_sample_values(width) + (setup->rotations ? transform_values(width) : 0);
}

/* At one time there are a sublayer's input, a query latent, and the inner inputs of its blocks. */
static size_t held_values(const struct calibration_setup *setup, unsigned experts_at_once)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    size_t inner = experts_at_once * input_values(setup, sizes->expert_width);

    for (size_t i = 0; i < model->inputs.count; i++)
        if (!is_normed(model->inputs.items[i]))
            inner = MAX(inner, input_values(setup, model->inputs.items[i]->width));
    return input_values(setup, sizes->hidden) + input_values(setup, sizes->q_rank) + inner;
}

static double count_products(const struct calibration_setup *setup)
{
    const struct model *model = setup->model;
    const struct architecture *sizes = &model->architecture;
    double tokens = (double)setup->samples->ids.count;
    double expert_tokens =
        tokens * (double)sizes->routing.picks / (double)MAX(sizes->routing.experts, 1);
    double products = (double)model_active_parameters(model) * tokens;

    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        products += search_products(input->width);
        if (setup->rotations)
            products += encode_products(input, input->is_routed ? expert_tokens : tokens);
    }
    for (size_t i = 0; i < setup->samples->all.count; i++)
        products += pow((double)setup->samples->all.items[i].length, 2) *
                    (double)(sizes->depth * sizes->heads * sizes->head_width);
    return products;
}

struct run_cost calibration_cost_of(const struct calibration_setup *setup, unsigned experts_at_once)
{
    enum { BYTES_PER_TOKEN = 8 + SPILLED_BYTES_PER_TOKEN, BYTES_PER_INPUT = KIB };
    size_t tokens = setup->samples->ids.count;
    struct run_cost cost = forward_cost(size_of(setup, 0, experts_at_once), setup->samples);

    cost.fixed_bytes += held_values(setup, experts_at_once) * sizeof(float) +
                        tokens * BYTES_PER_TOKEN + setup->model->inputs.count * BYTES_PER_INPUT;
    cost.worker_bytes += (search_pool_values(0, 1) - search_pool_values(0, 0)) * sizeof(float);
    cost.state_bytes += tokens * setup->model->architecture.hidden * sizeof(float);
    cost.operations = 2 * count_products(setup);
    return cost;
}

static void calibrator_open(struct calibrator *calibrator, const struct calibration_setup *setup,
                            struct arena *arena)
{
    const struct sample_set *samples = setup->samples;
    size_t inputs = setup->model->inputs.count;
    struct forward_size size =
        size_of(setup, setup->workers, setup->has_parallel_experts ? setup->workers : 1);

    *calibrator = (struct calibrator){
        .setup = setup,
        .is_best = setup->rotations != NULL,
        .forward = forward_make(size, samples, setup->workers, setup->kernels),
        .is_sink = arena_allocate(arena, samples->ids.count, sizeof(bool)),
        .samples = arena_allocate(arena, inputs, sizeof(struct activation_sample)),
        .encoder = { setup->model, setup->policy, setup->rotations, setup->reporter,
                     .transforms = arena_allocate(arena, inputs, sizeof(struct transform)) },
        .resume_path = arena_printf(arena, "%s" RESUME_SUFFIX, setup->path),
    };
    calibrator->had_resume_point = path_exists(calibrator->resume_path);
    calibrator->forward.spill_folder = setup->spill_folder;
    calibrator->forward.pass.measures_peak = true;
    for (size_t i = 0; i < samples->all.count; i++)
        calibrator->is_sink[samples->all.items[i].first] = true;
}

static void calibrator_close(struct calibrator *calibrator)
{
    for (size_t i = 0; i < calibrator->setup->model->inputs.count; i++) {
        activation_sample_free(&calibrator->samples[i]);
        transform_free(&calibrator->encoder.transforms[i]);
    }
    statistics_writer_close(&calibrator->writer);
    work_writer_close(&calibrator->encoder.work);
    states_close(&calibrator->states);
    forward_free(&calibrator->forward);
}

int calibration_run(const struct calibration_setup *setup, struct error *err)
{
    const struct model *model = setup->model;
    struct arena arena = { 0 };
    struct calibrator calibrator;

    calibrator_open(&calibrator, setup, &arena);
    bool failed =
        statistics_create(&calibrator.writer, setup->path, model, &setup->provenance, err) ||
        states_open(&calibrator.states, setup->samples->ids.count, model->architecture.hidden,
                    setup->spill_folder, err) ||
        calibrate_layers(&calibrator, err) || checkpoint_check_unchanged(model->checkpoint, err) ||
        statistics_commit(&calibrator.writer, err);

    /* What bad input has left is of no use to a later run. */
    calibrator.writer.is_kept &= !failed || err->blame != BLAME_INPUT;
    if (failed && calibrator.encoder.work.path && !calibrator.writer.is_kept)
        unlink(calibrator.encoder.work.path);
    calibrator_close(&calibrator);
    arena_free(&arena);
    return failed ? -1 : 0;
}
