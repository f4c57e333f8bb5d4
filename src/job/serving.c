#include "src/job/serving.h"

#include "formats/pooling.h"
#include "src/plan/footprint.h"

/* Tensor parallelism alone, unless the heads allow too few devices. */
static struct parallelism least_parallelism(const struct deployment *deployment,
                                            struct footprint footprint, uint64_t context)
{
    struct parallelism plain = { .data = 1 };

    plain.tensor = least_devices(deployment, footprint, plain, context);
    return plain.tensor ? plain
                        : roomiest_parallelism(deployment, footprint, 2, MOST_DEVICES, context);
}

/* The fewest of the target's devices that hold the model, with a context that leaves some room. */
static void size_launch(struct launch *launch, const struct plan *plan, struct target target)
{
    struct arena arena = { 0 };
    struct deployment deployment = { .target = target };
    struct error unknown = { 0 };

    if (!deployment_read(&deployment, plan->source, &arena, &unknown)) {
        uint64_t context = within_longest(&deployment.cache, MODEST_CONTEXT);
        launch->context = context < deployment.cache.longest ? context : 0;
        if (target.device) {
            deployment.device_bytes = device_bytes(target.device);
            launch->parallelism = least_parallelism(&deployment, footprint_of(plan), context);
        }
    }
    arena_free(&arena);
}

/* Its output suits only as many devices as it is made for. */
static const char *compression_for(const struct server *server, const struct launch *launch,
                                   struct arena *arena)
{
    const char *from = without_closing_slashes(launch->path, arena);

    return server->compress_command(shell_quoted(from, arena),
                                    shell_quoted(arena_printf(arena, "%s-w8a8sc", from), arena),
                                    MAX(launch->parallelism.tensor, 1), arena);
}

void describe_serving(struct write_result *result, const struct plan *plan, const char *folder,
                      unsigned features, struct reporter *reporter)
{
    struct launch launch = { .path = folder,
                             .traits = { plan->source->config, plan->options->format, features },
                             .dtype = plan->dtype,
                             .gives_vectors = is_embedding_model(plan->source) };
    struct target target = target_serving_folder(plan->options->target, launch.traits);
    /* Where only the format implies the server, its stand-in is as likely to be meant. */
    enum engine second =
        target.is_engine_implied && !target.device ? server_of(&target)->stand_in : ENGINE_NONE;

    target.engine = target.engine ? target.engine : ENGINE_VLLM;
    target.is_engine_implied = false;
    /* A warning has said why no server for this device will load it. */
    if (!plan->source->config || ((features & NEEDS_STAND_IN) && server_of(&target)->stand_in))
        return;
    size_launch(&launch, plan, target);
    if ((features & HAS_W8A8S) && server_of(&target)->compress_command)
        result->compression = compression_for(server_of(&target), &launch, &result->arena);
    result->limits_context = launch.context && server_of(&target)->is_given_context;

    const char *problem = target_objection(&target, launch.traits, FINDING_PROBLEM, &result->arena);
    if (problem)
        report_warning(reporter, "no command to serve it is given; %s", problem);
    else
        result->serving[0] = launch_command(&target, &launch, &result->arena);
    target.engine = second;
    if (second && !target_objection(&target, launch.traits, FINDING_PROBLEM, &result->arena))
        result->serving[1] = launch_command(&target, &launch, &result->arena);
}
