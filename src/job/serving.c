#include "src/job/serving.h"

#include "src/fit/footprint.h"
#include "src/target/launch.h"

/* The fewest of the target's devices that hold the model, with a context that leaves some room. */
static void size_launch(struct launch *launch, const struct plan *plan, struct target target)
{
    struct arena arena = { 0 };
    struct deployment deployment = { .target = target };
    struct error unknown = { 0 };

    if (!attention_shape_read(&deployment.shape, plan->source, &arena, &unknown)) {
        uint64_t context = modest_context(&deployment.shape);
        launch->context = context < deployment.shape.longest ? context : 0;
        if (target.device) {
            deployment.device_bytes = device_bytes(target.device);
            launch->devices = least_devices(&deployment, footprint_of(plan), context);
        }
    }
    arena_free(&arena);
}

static const char *first_problem(struct target target, struct folder_traits traits,
                                 struct arena *arena)
{
    struct findings findings = { 0 };
    const char *problem = NULL;

    target_check(&target, traits, &findings);
    if (findings.of[FINDING_PROBLEM].count)
        problem = arena_printf(arena, "%s", findings.of[FINDING_PROBLEM].items[0]);
    findings_free(&findings);
    return problem;
}

void describe_serving(struct write_result *result, const struct plan *plan, const char *folder,
                      unsigned features, struct reporter *reporter)
{
    struct launch launch = { .path = folder,
                             .traits = { plan->source->config, plan->options->format, features },
                             .dtype = plan->dtype };
    struct target target = target_serving(plan->options->target, plan->source->config);
    bool offers_both = target.engine == ENGINE_MINDIE && target.is_engine_implied && !target.device;

    target.engine = target.engine ? target.engine : ENGINE_VLLM;
    target.is_engine_implied = false;
    size_launch(&launch, plan, target);
    result->limits_context =
        launch.context && target.engine != ENGINE_MINDIE && target.engine != ENGINE_SGLANG;

    const char *problem = first_problem(target, launch.traits, &result->arena);
    if (problem)
        report_warning(reporter, "no command to serve it is given; %s", problem);
    else
        result->serving[0] = launch_command(&target, &launch, &result->arena);
    target.engine = ENGINE_VLLM_ASCEND;
    if (offers_both && !first_problem(target, launch.traits, &result->arena))
        result->serving[1] = launch_command(&target, &launch, &result->arena);
}
