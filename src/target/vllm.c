/* vLLM, and vLLM with its plug-in for Ascend. */
#include <inttypes.h>

#include "src/target/target.h"

static void print_command(FILE *out, const struct target *target, const struct launch *launch)
{
    fprintf(out, "vllm serve %s --dtype %s", launch->path, torch_dtype_name(launch->dtype));
    if (launch->gives_vectors)
        fputs(" --runner pooling", out);
    if (is_ascend_format(launch->traits.format))
        fputs(" --quantization ascend", out);
    else if (has_chip(target, NEW_HYGON) && is_all_dynamic(launch->traits.features))
        fputs(" -q slimquant_marlin", out); /* as in Hygon's cookbook */
    if (launch->traits.features & HAS_FP8_CACHE)
        fputs(" --kv-cache-dtype fp8", out);
    if (launch->parallelism.tensor > 1)
        fprintf(out, " --tensor-parallel-size %u", launch->parallelism.tensor);
    if (launch->parallelism.data > 1)
        fprintf(out, " --data-parallel-size %u", launch->parallelism.data);
    if (launch->parallelism.has_expert_parallel)
        fputs(" --enable-expert-parallel", out);
    /* vLLM does not start unless its cache holds this many tokens. */
    if (launch->context)
        fprintf(out, " --max-model-len %" PRIu64, launch->context);
    if (needs_remote_code(launch->traits.config))
        fputs(" --trust-remote-code", out);
}

static const char *compress_command(const char *from, const char *to, unsigned devices,
                                    struct arena *arena)
{
    return arena_printf(
        arena,
        "python examples/save_sharded_state_310.py --model %s --output %s --tensor-parallel-size "
        "%u --dtype float16 --quantization ascend --enable-compress",
        from, to, devices);
}

const struct server vllm_server = {
    .name = "vllm",
    .title = "vLLM",
    .format = FORMAT_COMPRESSED_TENSORS,
    .memory_percent = 92, /* --gpu-memory-utilization */
    .deals_experts_unevenly = true,
    .copies_shared_experts = true,
    .takes_int8_slabs = true,
    .is_given_context = true,
    .print_command = print_command,
    .mixes_schemes = true,
};

const struct server vllm_ascend_server = {
    .name = "vllm-ascend",
    .title = "vllm-ascend",
    .format = FORMAT_ASCEND,
    .memory_percent = 92,
    .half_cache_chips = BIT(CHIP_310P),
    .compress_command = compress_command,
    .tensor_parallel_chips = BIT(CHIP_310P),
    .is_given_context = true,
    .print_command = print_command,
    .mixes_schemes = true,
};

const struct server any_server = {
    .format = FORMAT_COMPRESSED_TENSORS,
    .memory_percent = 90,
    .deals_experts_unevenly = true,
    .copies_shared_experts = true,
    .takes_int8_slabs = true,
    .print_command = print_command,
    .mixes_schemes = true,
};
