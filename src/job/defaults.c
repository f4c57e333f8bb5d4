#include "src/job/defaults.h"

#include "formats/tokenizer/tokenizer.h"
#include "src/policy/four_bit.h"
#include "src/policy/recipes.h"
#include "src/stream/destination.h"
#include "src/stream/identity.h"

static bool was_begun_with(const struct write_request *request, const char *option,
                           const char *value)
{
    return !request->force && run_has_option(request->destination, option, value);
}

/* Release 0.3.0 kept BF16 where the server runs FP16. */
static void keep_old_dtype(struct plan_options *options, const struct write_request *request,
                           const struct checkpoint *source)
{
    if (!options->dtype && server_forces_f16(&options->target, source->config) &&
        was_begun_with(request, "dtype", torch_dtype_name(DTYPE_BF16)))
        options->dtype = DTYPE_BF16;
}

static bool can_be_static(const struct write_request *request, const struct checkpoint *source)
{
    const struct calibration_request *calibration = &request->calibration;

    if (calibration->is_split && !calibration->statistics_path)
        return false;
    return can_calibrate(source, calibration->statistics_path || calibration->text.path);
}

/* The model may prove to need another format than the flags alone did. */
static void choose_four_bit(struct plan_options *options, const struct write_request *request,
                            const struct checkpoint *source)
{
    const struct plan_options *asked = &request->options;
    enum format format = target_format_for(asked->target, asked->scheme, source->config);

    if (format && !asked->format) {
        options->target = asked->target;
        options->format = target_resolve(&options->target, format);
    }
    four_bit_choose_layers(options, source, true);
    if (is_static(options->beside_experts) && !can_be_static(request, source))
        four_bit_choose_layers(options, source, false);
}

static void choose_scheme(struct plan_options *options, const struct write_request *request,
                          const struct checkpoint *source, struct reporter *reporter)
{
    /* A run that an earlier release or --part began as w8a8 goes on so. */
    if (options->has_scheme || is_int8_source(source) ||
        was_begun_with(request, "scheme", DEFAULT_SCHEME->name))
        return;
    options->scheme = default_scheme(options, source, true);
    if (is_static(options->scheme) && !can_be_static(request, source))
        options->scheme = default_scheme(options, source, false);
    if (is_static(options->scheme) && recipe_for(source->config, options->format).is_static)
        report_note(reporter,
                    "using --scheme %s, as the vendor's recipe does; unlike w8a8, it needs "
                    "calibration with any --method",
                    options->scheme->name);
    else if (options->scheme != DEFAULT_SCHEME)
        report_note(reporter, "using --scheme %s, which suits this server and device",
                    options->scheme->name);
}

/* Commands that took rounding for the default, before requant could run the family or read its
 * tokenizer, still do. */
static void keep_old_method(struct plan_options *options, const struct write_request *request,
                            const struct checkpoint *source, struct reporter *reporter)
{
    const struct family *family = family_of(source->config);
    const char *reason = NULL;
    bool was_only_rounded = family && !family->is_not_run &&
                            (family->was_only_rounded || multimodal_of(source->config) ||
                             has_only_tiktoken(source->folder));

    if (!was_only_rounded || options->method || request->calibration.statistics_path ||
        request->calibration.text.path)
        return;
    if (was_begun_with(request, "method", method_names[METHOD_RTN]))
        reason = "the folder was begun so; --force starts it again";
    else if (request->calibration.is_split)
        reason = "calibration cannot be split by --part; run `requant calibrate SRC STATS` once, "
                 "and give every part --stats STATS";
    if (!reason)
        return;
    options->method = METHOD_RTN;
    report_note(reporter, "using --method rtn, not smooth: %s", reason);
}

void choose_defaults(struct plan_options *options, const struct write_request *request,
                     const struct checkpoint *source, struct reporter *reporter)
{
    if (!options->scheme)
        return;
    choose_four_bit(options, request, source);
    keep_old_dtype(options, request, source);
    choose_scheme(options, request, source, reporter);
    keep_old_method(options, request, source, reporter);
    if (!was_begun_with(request, "command", "quantize"))
        return;
    options->ignores_recipe = !was_begun_with(request, "recipe", RECIPE_FOLLOWED);
    options->ignores_mtp = !was_begun_with(request, MTP_OPTION, MTP_CALIBRATED);
    /* The run may have been begun on another kind of processor. */
    if (!options->precision)
        options->precision =
            was_begun_with(request, PRECISION_OPTION, "bf16") ? DTYPE_BF16 : DTYPE_F32;
}
