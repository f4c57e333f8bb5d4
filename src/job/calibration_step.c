#include "src/job/calibration_step.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "src/calibrate/extra_samples.h"
#include "src/calibrate/fingerprint.h"

/* The share of its best rate that a product keeps up; and how many F32 operations take as long as a
 * step that handles one value outside of products. */
#define PRODUCT_SHARE 0.85
#define OPERATIONS_PER_VALUE 100

/* Each takes memory, and none changes the result. */
static void add_speedups(struct calibration_setup *setup, const struct resources *resources,
                         struct memory_need *need)
{
    uint64_t plain = calibration_cost_of(setup, 1).fixed_bytes;

    setup->packs_factors = setup->rotations != NULL;
    if (!add_if_it_fits(resources, need, calibration_cost_of(setup, 1).fixed_bytes - plain))
        setup->packs_factors = false;
    uint64_t one_lane = calibration_cost_of(setup, 1).fixed_bytes;

    setup->lanes = expert_lanes_for(setup->model, resources->threads);
    while (setup->lanes > 1 &&
           !add_if_it_fits(resources, need,
                           calibration_cost_of(setup, setup->lanes).fixed_bytes - one_lane))
        setup->lanes = setup->lanes * 3 / 4;
}

static int budget(struct calibration_step *step, const struct resources *resources,
                  struct error *err)
{
    struct calibration_setup *setup = &step->setup;
    struct run_cost cost = calibration_cost_of(setup, 1);
    struct memory_need need = { cost.fixed_bytes, cost.worker_bytes };
    uint64_t resume_bytes =
        setup->samples->ids.count * state_width(&setup->model->architecture) * sizeof(float);

    step->spills = !add_if_it_fits(resources, &need, cost.state_bytes);
    add_speedups(setup, resources, &need);
    setup->saves_beside = !step->spills && add_if_it_fits(resources, &need, resume_bytes);
    step->cost = cost;
    /* A resume point is written before the last one is removed. */
    step->report.disk_bytes =
        statistics_bytes(setup->model) + 2 * resume_bytes + (step->spills ? cost.state_bytes : 0);
    setup->workers = workers_within(resources, need, &step->report.memory_bytes, err);
    return setup->workers ? check_stack(err) : -1;
}

enum precision choose_precision(enum dtype asked)
{
    if (!asked)
        return fastest_precision();
    return asked == DTYPE_BF16 ? PRECISION_BF16 : PRECISION_F32;
}

int calibration_step_prepare(struct calibration_step *step, const struct model *model,
                             uint64_t model_hash, const struct text_request *text,
                             const struct resources *resources, struct error *err)
{
    struct calibration_setup *setup = &step->setup;
    struct sample_set *samples = &step->samples;
    struct calibration_report *report = &step->report;
    struct error why = { 0 };

    if (model_check_depth(model, &why))
        report_warning(resources->reporter, "%s", why.message);
    if (samples_load(samples, text, TEXT_FOR_CALIBRATION, model->checkpoint->folder,
                     model->architecture.vocabulary, resources->reporter, err) ||
        forward_check_samples(model, samples, err))
        return -1;
    report->precision = setup->provenance.precision;
    report->samples = samples->all.count;
    report->tokens = samples->ids.count;
    samples_add_sink_tokens(samples);
    if (setup->rotations)
        samples_add_random_tokens(samples, model->architecture.vocabulary);
    setup->model = model;
    setup->samples = samples;
    setup->provenance = (struct provenance){
        model_hash,     samples_fingerprint(samples),       report->samples,
        report->tokens, setup->provenance.measures_closely, setup->provenance.precision
    };
    setup->kernels = &resources->kernels;
    setup->reporter = resources->reporter;
    return budget(step, resources, err);
}

/* Operations a second, on one thread. */
static double measure_rate(enum precision precision)
{
    enum { SIDE = 384, DEPTH = 1024, TRIES = 12 };
    struct gemm gemm = gemm_for(precision);
    float *zeros = allocate((size_t)SIDE * (DEPTH + SIDE), sizeof *zeros);
    struct packed in = { zeros, packed_depth(gemm, DEPTH) };
    double fastest = 1e9;

    for (int i = 0; i < TRIES; i++) {
        double start = host_seconds();
        multiply_packed(gemm, matrix_of(zeros + (size_t)SIDE * DEPTH, SIDE, SIDE), GEMM_SET, in,
                        in);
        double seconds = host_seconds() - start;
        fastest = MIN(fastest, seconds);
    }
    free(zeros);
    return 2.0 * SIDE * SIDE * DEPTH / fastest;
}

void calibration_step_estimate(struct calibration_step *step)
{
    double f32_rate = measure_rate(PRECISION_F32);
    double of_products = step->cost.operations / measure_rate(step->setup.provenance.precision) +
                         step->cost.f32_operations / f32_rate;
    double of_values = OPERATIONS_PER_VALUE * step->cost.values / f32_rate;

    step->report.seconds =
        (of_products / PRODUCT_SHARE + of_values) / MIN(step->setup.workers, host_cores());
}

int calibration_step_run(struct calibration_step *step, const char *path, struct error *err)
{
    char *copy = must(strdup(path));
    double start = host_seconds();

    step->setup.path = path;
    step->setup.spill_folder = step->spills ? dirname(copy) : NULL;
    if (step->spills)
        report_note(step->setup.reporter,
                    "the hidden states do not fit under the memory cap, so they spill to %s",
                    step->setup.spill_folder);
    int status = calibration_run(&step->setup, err);
    step->report.seconds = host_seconds() - start;
    free(copy);
    return status;
}

void calibration_step_free(struct calibration_step *step)
{
    samples_free(&step->samples);
}
