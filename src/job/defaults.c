#include "src/job/defaults.h"

#include "src/plan/plan.h"
#include "src/text/samples.h"

static void ignore_message(struct reporter *reporter, enum report_level level, const char *text)
{
    (void)reporter, (void)level, (void)text;
}

struct reporter silent_reporter = { .message = ignore_message };

bool can_calibrate(const struct checkpoint *source, bool has_samples)
{
    struct error ignored = { 0 };
    struct model *model = model_open(source, &ignored);
    bool can = model && (has_samples || tokenizer_is_usable(source->folder, &ignored));

    model_close(model);
    return can;
}

const struct scheme *default_scheme(const struct plan_options *options,
                                    const struct checkpoint *source, bool may_be_static)
{
    struct target target = target_serving(options->target, source->config);
    unsigned features = model_features(source->config, output_dtype_for(options, source));

    return target_best_scheme(&target,
                              (struct folder_traits){ source->config, options->format, features },
                              may_be_static);
}
