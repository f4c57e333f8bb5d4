/* SGLang, on GPUs and on Ascend. */
#include "src/target/target.h"

/* With DP attention, its --tp-size counts the devices of all ranks. A dense model is just copied.
 */
static void print_parallelism(FILE *out, const struct launch *launch)
{
    struct parallelism split = launch->parallelism;
    bool has_dp_attention = split.data > 1 && config_experts(launch->traits.config);
    unsigned size = has_dp_attention ? devices_of(split) : split.tensor;

    if (size > 1)
        fprintf(out, " --tp-size %u", size);
    if (split.data > 1)
        fprintf(out, " --dp-size %u%s", split.data,
                has_dp_attention ? " --enable-dp-attention" : "");
    if (split.has_expert_parallel)
        fprintf(out, " --ep-size %u", size);
}

static void print_command(FILE *out, const struct target *target, const struct launch *launch)
{
    unsigned features = launch->traits.features;

    fprintf(out, "python -m sglang.launch_server --model-path %s --dtype %s", launch->path,
            torch_dtype_name(launch->dtype));
    if (launch->gives_vectors)
        fputs(" --is-embedding", out);
    /* On a GPU its compressed-tensors loader refuses INT8 experts, and w8a8_int8 takes the same
     * tensors. On Ascend it is the other way round. */
    if (is_ascend_format(launch->traits.format))
        fputs(" --quantization modelslim", out);
    else if (is_all_dynamic(features) && !has_chip(target, ASCEND_CHIPS))
        fputs(" --quantization w8a8_int8", out);
    /* Or it may load them into the quantized routed experts' tensor. */
    if ((features & (HAS_FLOAT_SHARED_EXPERTS | HAS_W4A8)) && launch->traits.format)
        fputs(" --disable-shared-experts-fusion", out);
    if (features & HAS_FP8_CACHE)
        fputs(" --kv-cache-dtype fp8_e4m3", out);
    print_parallelism(out, launch);
    if (needs_remote_code(launch->traits.config))
        fputs(" --trust-remote-code", out);
}

const struct server sglang_server = {
    .name = "sglang",
    .title = "SGLang",
    .format = FORMAT_COMPRESSED_TENSORS,
    .memory_percent = 90, /* an assumption: it works out its own */
    .print_command = print_command,
    .mixes_schemes = true,
};
