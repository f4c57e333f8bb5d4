/* The last lines of a summary: how to serve the folder. */

#include "src/cli/commands.h"

void print_serving(const struct write_request *request, const struct write_result *result)
{
    const char *path = request->destination;
    struct arena arena = { 0 };

    if (request->options.compresses)
        print_lines(
            stdout, "  unpack       ",
            arena_printf(&arena, "zstd -d --rm %s/*.safetensors.zst", shell_quoted(path, &arena)));
    for (size_t i = 0; i < COUNT_OF(result->serving) && result->serving[i]; i++)
        print_lines(stdout, i ? "               " : "  serve        ", result->serving[i]);
    if (result->limits_context)
        puts("               (`requant fit` says how far your devices let --max-model-len rise)");
    if (result->dtype == DTYPE_BF16 && !result->target.device &&
        (result->target.engine == ENGINE_MINDIE || result->target.engine == ENGINE_VLLM_ASCEND))
        puts("  note         the 310P (Atlas 300I) and the 910A have no BF16: for them, add "
             "--device");
    arena_free(&arena);
}
