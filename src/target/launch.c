#include "src/target/launch.h"

#include <inttypes.h>

static bool needs_remote_code(json_object *config)
{
    return json_member(config, "auto_map") || config_is_family(config, LIST("kimi*"));
}

static bool is_all_dynamic(unsigned features)
{
    return (features & HAS_ANY_SCHEME) == HAS_DYNAMIC_W8A8;
}

static void launch_vllm(FILE *out, const struct target *target, const struct launch *launch)
{
    fprintf(out, "vllm serve %s --dtype %s", launch->path, torch_dtype_name(launch->dtype));
    if (is_ascend_format(launch->traits.format))
        fputs(" --quantization ascend", out);
    else if (has_chip(target, BIT(CHIP_BW1000) | BIT(CHIP_BW1100)) &&
             is_all_dynamic(launch->traits.features))
        fputs(" -q slimquant_marlin", out); /* as in Hygon's cookbook */
    if (launch->devices > 1)
        fprintf(out, " --tensor-parallel-size %u", launch->devices);
    /* vLLM does not start unless its cache holds this many tokens. */
    if (launch->context)
        fprintf(out, " --max-model-len %" PRIu64, launch->context);
    if (needs_remote_code(launch->traits.config))
        fputs(" --trust-remote-code", out);
}

static void launch_sglang(FILE *out, const struct target *target, const struct launch *launch)
{
    unsigned features = launch->traits.features;

    fprintf(out, "python -m sglang.launch_server --model-path %s --dtype %s", launch->path,
            torch_dtype_name(launch->dtype));
    /* On a GPU its compressed-tensors loader refuses INT8 experts, and w8a8_int8 takes the same
     * tensors. On Ascend it is the other way round. */
    if (is_ascend_format(launch->traits.format))
        fputs(" --quantization modelslim", out);
    else if (is_all_dynamic(features) && !has_chip(target, ASCEND_CHIPS))
        fputs(" --quantization w8a8_int8", out);
    /* Or it may load them into the quantized routed experts' tensor. */
    if ((features & HAS_FLOAT_SHARED_EXPERTS) && launch->traits.format)
        fputs(" --disable-shared-experts-fusion", out);
    if (launch->devices > 1)
        fprintf(out, " --tp-size %u", launch->devices);
    if (needs_remote_code(launch->traits.config))
        fputs(" --trust-remote-code", out);
}

static void launch_mindie(FILE *out, const struct target *target, const struct launch *launch)
{
    (void)target;
    fprintf(out, "MindIE: set modelWeightPath to %s", launch->path);
    if (launch->devices > 1)
        fprintf(out, ", worldSize to %u", launch->devices);
    if (config_is_family(launch->traits.config, LIST("kimi*")))
        fputs(", trustRemoteCode to true", out);
    fprintf(out, ", and leave torch_dtype at %s", torch_dtype_name(launch->dtype));
}

static const struct server {
    void (*launch)(FILE *out, const struct target *target, const struct launch *launch);
    unsigned memory_percent;
} servers[ENGINE_COUNT] = {
    [ENGINE_NONE] = { launch_vllm, 90 },
    [ENGINE_VLLM] = { launch_vllm, 92 },        /* --gpu-memory-utilization */
    [ENGINE_SGLANG] = { launch_sglang, 90 },    /* an assumption: it works out its own */
    [ENGINE_VLLM_ASCEND] = { launch_vllm, 92 }, /* as vLLM */
    [ENGINE_MINDIE] = { launch_mindie, 80 },    /* NPU_MEMORY_FRACTION */
};

const char *launch_command(const struct target *target, const struct launch *launch,
                           struct arena *arena)
{
    struct launch quoted = *launch;
    struct text_stream stream;

    quoted.path = shell_quoted(launch->path, arena);
    servers[target->engine].launch(text_stream_open(&stream), target, &quoted);
    return text_stream_close(&stream, arena);
}

unsigned server_memory_percent(const struct target *target)
{
    return servers[target->engine].memory_percent;
}

bool server_halves_cache(const struct target *target)
{
    return target->engine == ENGINE_VLLM_ASCEND && chip_of(target) == CHIP_310P;
}
