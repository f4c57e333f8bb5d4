/* The last lines of a summary: how to serve the folder. */
#include "formats/config.h"
#include "src/cli/commands.h"

static const char *how_to_serve(enum engine engine, const char *path,
                                const struct write_result *result, struct arena *arena)
{
    const char *dtype = torch_dtype_name(result->dtype), *quoted = shell_quoted(path, arena);
    bool is_ascend = is_ascend_format(result->format);
    /* Its compressed-tensors loader refuses INT8 experts, and this one takes the same tensors. */
    bool is_dynamic_only =
        result->by_scheme[SCHEME_W8A8].layers && !result->by_scheme[SCHEME_W8A8_STATIC].layers &&
        !result->by_scheme[SCHEME_W8A16].layers && !result->by_scheme[SCHEME_FP8].layers;

    if (engine == ENGINE_MINDIE)
        return arena_printf(arena, "MindIE: set modelWeightPath to %s, and leave torch_dtype at %s",
                            quoted, dtype);
    if (engine == ENGINE_SGLANG)
        return arena_printf(arena, "python -m sglang.launch_server --model-path %s --dtype %s%s",
                            quoted, dtype,
                            is_ascend         ? " --quantization modelslim"
                            : is_dynamic_only ? " --quantization w8a8_int8"
                                              : "");
    return arena_printf(arena, "vllm serve %s --dtype %s%s", quoted, dtype,
                        is_ascend ? " --quantization ascend" : "");
}

void print_serving(const struct write_request *request, const struct write_result *result)
{
    const char *path = request->destination;
    struct arena arena = { 0 };

    if (request->options.compresses)
        print_lines(
            stdout, "  unpack       ",
            arena_printf(&arena, "zstd -d --rm %s/*.safetensors.zst", shell_quoted(path, &arena)));
    print_lines(stdout, "  serve        ",
                how_to_serve(result->target.engine, path, result, &arena));
    if (result->target.is_engine_implied && result->format == FORMAT_ASCEND &&
        !result->target.device)
        print_lines(stdout, "               ",
                    how_to_serve(ENGINE_VLLM_ASCEND, path, result, &arena));
    if (result->dtype == DTYPE_BF16 && !result->target.device &&
        (result->target.engine == ENGINE_MINDIE || result->target.engine == ENGINE_VLLM_ASCEND))
        puts("  note         the 310P (Atlas 300I) and the 910A have no BF16: for them, add "
             "--device");
    arena_free(&arena);
}
