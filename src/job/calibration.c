#include "src/job/calibration.h"

#include <string.h>

#include "src/calibrate/fingerprint.h"
#include "src/policy/four_bit.h"

static bool wants_static_scales(const struct plan_options *options)
{
    bool found = is_static(options->scheme) || is_static(options->beside_experts);

    for (size_t i = 0; i < options->choices.count; i++)
        found |= is_static(options->choices.items[i].scheme);
    return found;
}

int calibration_load(struct calibration *calibration, const char *path, struct error *err)
{
    calibration->statistics =
        statistics_open(path, calibration->model, calibration->model_hash, err);
    return calibration->statistics ? 0 : -1;
}

/* Only a user who asked for nothing that needs calibration gets rounding in its place. */
static int open_model(struct calibration *calibration, const struct checkpoint *source,
                      struct plan_options *options, bool may_round, struct reporter *reporter,
                      struct error *err)
{
    struct error why = { 0 };

    calibration->model = model_open(source, &why);
    if (calibration->model && (!may_round || tokenizer_is_usable(source->folder, &why))) {
        options->method = options->method ? options->method : METHOD_SMOOTH;
        return 0;
    }
    if (!may_round || why.blame != BLAME_INPUT) {
        *err = why;
        if (options->max_size)
            return refuse(err, "--max-size has to run the model; without it, --method rtn and "
                               "--layer can mix schemes");
        return refuse(
            err, "calibration has to run the model; --method rtn with a dynamic scheme%s does not",
            options->cache_code ? " and no --kv-cache" : "");
    }
    /* A model may have many faults, and one will do. A tokenizer's comes with its remedy. */
    const char *reason = calibration->model ? why.message : why.first.text;
    model_close(calibration->model);
    calibration->model = NULL;
    options->method = METHOD_RTN;
    report_note(reporter, "using --method rtn, not smooth: %s", reason);
    return 0;
}

static void choose_rotations(struct calibration *calibration, struct reporter *reporter)
{
    calibration->step.setup.rotations = &calibration->rotations;
    calibration->rotations = rotations_choose(calibration->model);
    if (calibration->rotations.obstacle)
        report_note(reporter, "the residual stream is not rotated: with %s that would not be exact",
                    calibration->rotations.obstacle);
    else if (calibration->model->mtp)
        report_note(reporter, "the prediction layer is rotated too, which changes a few of its "
                              "drafts, but never the model's answers");
    /* The statistics are of the rotated model, and must never pass for the source's. */
    calibration->model_hash = ~calibration->model_hash;
}

static bool wants_only_fp8(const struct plan_options *options)
{
    bool is_only = has_codes(options->scheme, CODE_E4M3);

    for (size_t i = 0; i < options->choices.count; i++)
        is_only &= has_codes(options->choices.items[i].scheme, CODE_E4M3) ||
                   !options->choices.items[i].scheme;
    return is_only;
}

/* Where smoothing would do no good, or harm. `has_data`: the user gave a text or statistics. */
static void prefer_rounding(struct plan_options *options, const struct checkpoint *source,
                            bool has_adapter, bool has_data, struct reporter *reporter)
{
    /* With --kv-cache or --max-size, the data may be only for that. */
    bool is_asked =
        options->method > METHOD_RTN || (has_data && !options->cache_code && !options->max_size);
    const char *reason = NULL;

    if (!options->scheme || options->method == METHOD_RTN)
        return;
    if (wants_only_fp8(options))
        reason =
            "FP8's error is relative to each value, and smoothing and GPTQ are made for INT8's";
    else if (!is_asked && is_int8_source(source))
        reason = "the source is INT8 already";
    else if (!is_asked && four_bit_keeps_codes(options, source))
        reason = "the output can hold the source's 4-bit codes as they are";
    else if (has_adapter && !is_asked)
        reason = "the adapter beside the model fits its weights only as they are";
    else if (has_adapter)
        report_warning(reporter,
                       "calibration rescales the weights, so the adapter beside them will give "
                       "wrong results; merge it first, or use --method rtn");
    if (!reason)
        return;
    if (options->method)
        report_warning(reporter, "using --method rtn: %s", reason);
    else
        report_note(reporter, "using --method rtn: %s", reason);
    options->method = METHOD_RTN;
}

static int check_sensitivities(const struct statistics *statistics,
                               const struct plan_options *options, struct error *err)
{
    if (!options->max_size || statistics->measures_closely)
        return 0;
    return refuse(err,
                  "%s: does not measure each layer's effect closely enough for --max-size; "
                  "calibrate again with --for-max-size",
                  statistics->file->path);
}

static int check_request(const struct calibration_request *request,
                         const struct plan_options *options, struct error *err)
{
    if (request->is_split && options->method == METHOD_BEST)
        return refuse(err, "--method best cannot be split by --part: each layer needs the output "
                           "of the one before; run it as one job, which resumes if it is stopped");
    if (request->statistics_path && options->method == METHOD_BEST)
        return refuse(err, "--method best cannot use --stats: it rounds each layer by that layer's "
                           "inputs, which no statistics file holds; give it the text with --calib");
    if (request->statistics_path && request->has_text_flags)
        return refuse(err,
                      "--stats has its text already; leave out --calib, --samples and --seq-len");
    return 0;
}

int calibration_prepare(struct calibration *calibration, const struct checkpoint *source,
                        bool has_adapter, struct plan_options *options,
                        const struct calibration_request *request,
                        const struct resources *resources, struct error *err)
{
    struct calibration_setup *setup = &calibration->step.setup;
    enum precision precision = choose_precision(options->precision);
    bool needs_scales = wants_static_scales(options);
    bool has_data = request->statistics_path || request->text.path || request->text.records;

    options->precision = DTYPE_NONE;
    if (check_request(request, options, err))
        return -1;
    prefer_rounding(options, source, has_adapter, has_data, resources->reporter);
    if (options->method == METHOD_RTN && !has_data && has_static_layers(source))
        needs_scales = false;
    needs_scales |= options->cache_code != CODE_FLOAT || options->max_size;
    if (!options->scheme || (options->method == METHOD_RTN && !needs_scales)) {
        if (request->statistics_path || request->has_text_flags)
            report_note(resources->reporter,
                        "--method rtn does not calibrate, so it uses no text and no --stats");
        return 0;
    }
    if (open_model(calibration, source, options, !options->method && !needs_scales && !has_data,
                   resources->reporter, err))
        return -1;
    if (!calibration->model)
        return 0;
    if (model_fingerprint(calibration->model, &calibration->model_hash, err))
        return -1;
    if (options->ignores_mtp)
        model_drop_mtp(calibration->model);
    if (request->statistics_path && calibration_load(calibration, request->statistics_path, err))
        return -1;
    options->calibrates_mtp = calibration->model->mtp;
    if (request->statistics_path)
        return check_sensitivities(calibration->statistics, options, err);
    if (request->is_split)
        return refuse(err,
                      "calibration cannot be split by --part: each layer needs the output of "
                      "the one before; run `requant calibrate SRC STATS%s` once and give every "
                      "part --stats STATS%s",
                      options->max_size ? " --for-max-size" : "",
                      options->max_size ? "" : ", or use --method rtn with a dynamic scheme");
    if (options->method == METHOD_BEST)
        choose_rotations(calibration, resources->reporter);
    calibration->is_own = true;
    options->precision = precision == PRECISION_BF16 ? DTYPE_BF16 : DTYPE_F32;
    setup->provenance.precision = precision;
    setup->provenance.measures_closely = options->max_size != 0;
    setup->save_seconds = request->save_seconds;
    return calibration_step_prepare(&calibration->step, calibration->model, calibration->model_hash,
                                    &request->text, resources, err);
}

uint64_t calibration_work_bytes(const struct plan *plan)
{
    uint64_t bytes = plan_bytes(plan);

    /* Scales and routers are F32 there, and what becomes FP8 is still 16-bit. */
    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        bytes += 2 * linear->rows;
        if (linear->role == ROLE_ROUTER)
            bytes += 2 * linear->rows * linear->cols;
        else if (has_codes(plan->linears[i].scheme, CODE_E4M3))
            bytes += linear->rows * linear->cols;
        else if (has_groups(plan->linears[i].scheme))
            bytes += 2 * linear->rows * linear->cols / plan->policy->group_size;
    }
    return bytes;
}

uint64_t calibration_hash(const struct calibration *calibration)
{
    if (calibration->is_own)
        return calibration->step.setup.provenance.text_hash;
    return calibration->statistics ? calibration->statistics->hash : 0;
}

void calibration_free(struct calibration *calibration)
{
    calibration_step_free(&calibration->step);
    checkpoint_close(calibration->encoded);
    statistics_close(calibration->statistics);
    model_close(calibration->model);
}
