#include "src/job/calibration_step.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "src/best/finisher.h"
#include "src/calibrate/extra_samples.h"
#include "src/calibrate/fingerprint.h"

/* The share of the time that goes to matrix products at full speed. */
#define PRODUCT_SHARE 0.8

int calibration_step_prepare(struct calibration_step *step, const struct model *model,
                             uint64_t model_hash, const struct text_request *text,
                             const struct resources *resources, struct error *err)
{
    struct sample_set *samples = &step->samples;
    struct calibration_report *report = &step->report;
    struct error why = { 0 };

    if (model_check_depth(model, &why))
        report_warning(resources->reporter, "%s", why.message);
    if (samples_load(samples, text, TEXT_FOR_CALIBRATION, model->checkpoint->folder,
                     model->architecture.vocabulary, resources->reporter, err))
        return -1;
    report->samples = samples->all.count;
    report->tokens = samples->ids.count;
    samples_add_leaders(samples);
    if (step->is_for_best)
        samples_add_strangers(samples, model->architecture.vocabulary);

    struct run_cost cost = calibration_cost_of(model, samples);
    struct run_cost extra =
        step->is_for_best ? finisher_cost_of(model, samples) : (struct run_cost){ 0 };
    struct memory_need need = { cost.fixed_bytes + extra.fixed_bytes, cost.worker_bytes,
                                .uses_blas = true };

    step->spills = !add_if_it_fits(resources, &need, cost.state_bytes);
    step->operations = cost.operations + extra.operations;
    /* A bookmark is written before the last one is removed. */
    report->disk_bytes = statistics_bytes(model) +
                         2 * samples->ids.count * model->architecture.hidden * sizeof(float) +
                         (step->spills ? cost.state_bytes : 0);
    step->calibration = (struct calibration){
        .model = model,
        .samples = samples,
        .provenance = { model_hash, samples_fingerprint(samples), report->samples, report->tokens },
        .workers = workers_within(resources, need, &report->memory_bytes, err),
        .kernels = &resources->kernels,
        .reporter = resources->reporter,
    };
    return step->calibration.workers ? 0 : -1;
}

void calibration_step_estimate(struct calibration_step *step)
{
    enum { SIDE = 512, TRIES = 8 };
    size_t values = (size_t)SIDE * SIDE;
    float *zeros = allocate(2 * values, sizeof *zeros);
    struct matrix in = matrix_of(zeros, SIDE, SIDE), out = matrix_of(zeros + values, SIDE, SIDE);
    double fastest = 1e9;

    blas_use_one_thread();
    for (int i = 0; i < TRIES; i++) {
        double start = host_seconds();
        multiply_transposed(out, in, in, false);
        double seconds = host_seconds() - start;
        fastest = MIN(fastest, seconds);
    }
    free(zeros);
    double rate = 2.0 * SIDE * SIDE * SIDE / fastest * step->calibration.workers;
    step->report.seconds = step->operations / rate / PRODUCT_SHARE;
}

int calibration_step_run(struct calibration_step *step, const char *path, struct error *err)
{
    char *copy = must(strdup(path));
    double start = host_seconds();

    step->calibration.path = path;
    step->calibration.spill_folder = step->spills ? dirname(copy) : NULL;
    if (step->spills)
        report_note(step->calibration.reporter,
                    "the hidden states do not fit under the memory cap, so they spill to %s",
                    step->calibration.spill_folder);
    int status = calibration_run(&step->calibration, err);
    step->report.seconds = host_seconds() - start;
    free(copy);
    return status;
}

void calibration_step_free(struct calibration_step *step)
{
    samples_free(&step->samples);
}
