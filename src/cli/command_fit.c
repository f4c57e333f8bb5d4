#include <inttypes.h>
#include <string.h>

#include "src/cli/commands.h"

/* The command that makes an option. */
static const char *command_for(const struct fit_request *request, const struct fit_option *option,
                               struct fit_result *result)
{
    struct arena *arena = &result->arena;
    const char *source = result->folder ? without_closing_slashes(result->folder, arena) : "MODEL";

    const struct plan_options *options = &option->options;
    struct text_stream stream;
    FILE *out = text_stream_open(&stream);

    fprintf(out, "requant %s %s %s", options->scheme ? "quantize" : "convert",
            shell_quoted(source, arena), shell_quoted(option->output, arena));
    if (options->scheme && (options->scheme != DEFAULT_SCHEME || result->is_quantized))
        fprintf(out, " --scheme %s", scheme_name(options->scheme));
    if (options->group_size)
        fprintf(out, " --group-size %u", options->group_size);
    if (options->cache_code)
        fprintf(out, " --kv-cache %s", cache_code_names[options->cache_code]);
    if (options->dtype)
        fprintf(out, " --dtype %s", option->name);
    if (request->target.engine)
        fprintf(out, " --engine %s", servers[request->target.engine]->name);
    if (request->target.device)
        fprintf(out, " --device %s", request->target.device->name);
    return text_stream_close(&stream, arena);
}

static const char *filling_command(const struct fit_request *request,
                                   const struct fit_option *option, struct fit_result *result)
{
    bool is_whole = option->max_size % GIB == 0;

    return arena_printf(&result->arena, "%s --max-size %" PRIu64 "%s",
                        command_for(request, option, result),
                        option->max_size / (is_whole ? GIB : MIB), is_whole ? "GiB" : "MiB");
}

/* What else to try, and what to look for if memory runs out all the same. Ends in NULL. */
static const char **hints_for(struct fit_result *result)
{
    struct arena *arena = &result->arena;
    const char **hints = arena_allocate(arena, 6, sizeof *hints), **next = hints;
    const struct fit_option *best = result->best;

    if (result->device_has_fp8 && result->is_fp8)
        *next++ = "The model is FP8 and so is the device's arithmetic: served as it is, it takes "
                  "about as much as w8a8.";
    else if (result->device_has_fp8 && result->options[OPTION_W8A8].obstacle)
        *next++ = "The device has FP8: `requant quantize --scheme fp8` takes as much as w8a8.";
    /* Well under, so not FP8. */
    if (result->stored.bytes &&
        result->stored.bytes < result->options[OPTION_W8A8].unsplit_bytes / 4 * 3)
        *next++ = arena_printf(arena,
                               "As it is stored, the model takes %s, less than in 8 bits: "
                               "a server that has its encoding on your device needs no conversion.",
                               size_text(result->stored.bytes).text);
    if (!best)
        return hints;
    *next++ = arena_printf(
        arena,
        "If it runs out of memory with well under %s of its own allocated, other processes are "
        "holding the cards: look for them with npu-smi info, hy-smi or nvidia-smi.",
        size_text(best->load.weight_bytes).text);
    if (devices_of(result->parallelism) > 1 && result->has_experts)
        *next++ = arena_printf(
            arena,
            "If each device takes nearly the unsplit %s, or fills up while loading, the server has "
            "not split the experts. Use a server that has its own class for this family; "
            "vLLM's Transformers fallback does not seem to split them.",
            size_text(best->unsplit_bytes).text);
    else if (result->parallelism.tensor > 1)
        *next++ = arena_printf(
            arena,
            "If each device takes nearly the unsplit %s, or fills up while loading, check that "
            "the tensor-parallel size is %u.",
            size_text(best->unsplit_bytes).text, result->parallelism.tensor);
    if (has_codes(best->options.scheme, CODE_INT4) && !best->keeps_codes)
        *next++ = "4 bits add far more error than 8: --method best lowers it, and "
                  "`requant eval` measures what is left.";
    if (best->options.dtype == DTYPE_F16)
        *next = "Some models that were trained in BF16 overflow in FP16: try a few prompts before "
                "you rely on it.";
    return hints;
}

static void describe_parallelism(json_object *out, struct parallelism parallelism)
{
    json_set_integer(out, "count", devices_of(parallelism));
    json_set_integer(out, "tensor_parallel_size", parallelism.tensor);
    json_set_integer(out, "data_parallel_size", parallelism.data);
    json_set_flag(out, "expert_parallel", parallelism.has_expert_parallel);
}

static void describe_load(json_object *out, struct device_load load, struct parallelism parallelism)
{
    json_set_count(out, "weight_bytes_per_device", load.weight_bytes);
    json_set_count(out, "kv_bytes_per_token", load.token_bytes);
    json_set_count(out, "kv_bytes_per_sequence", load.sequence_bytes);
    json_set_count(out, "kv_tokens", load.cache_tokens);
    json_set_count(out, "kv_tokens_in_all", load.cache_tokens * parallelism.data);
}

static void describe_other_split(json_object *out, const struct other_split *other)
{
    describe_parallelism(out, other->parallelism);
    describe_load(out, other->load, other->parallelism);
    json_set_text(out, "serve_command", other->serve_command);
}

static void describe_option(json_object *out, const struct fit_request *request,
                            const struct fit_option *option, struct fit_result *result)
{
    json_set_string(out, "name", option->name);
    json_set_count(out, "weight_bytes", option->unsplit_bytes);
    describe_load(out, option->load, result->parallelism);
    json_set_count(out, "max_context", option->max_context);
    json_set_flag(out, "fits", option->fits);
    json_set_flag(out, "supported", !option->obstacle);
    if (option->least_devices)
        json_set_integer(out, "least_devices", option->least_devices);
    if (option->obstacle || option->doubt)
        json_set_string(out, "note", option->obstacle ? option->obstacle : option->doubt);
    if (option->obstacle)
        return;
    json_set_text(out, "command", command_for(request, option, result));
    json_set_text(out, "serve_command", option->serve_command);
    if (option->max_size) {
        json_set_count(out, "max_size", option->max_size);
        json_set_text(out, "max_size_command", filling_command(request, option, result));
    }
    if (option->other.serve_command)
        describe_other_split(json_set_object(out, "other_split"), &option->other);
}

static void describe(json_object *out, const struct fit_request *request, struct fit_result *result)
{
    json_set_count(out, "parameters", result->parameters);
    json_set_flag(out, "from_weights", result->has_weights);
    if (result->stored.tensors) {
        json_set_count(out, "tensors", result->stored.tensors);
        json_set_count(out, "bytes", result->stored.bytes);
    }
    describe_parallelism(out, result->parallelism);
    json_set_count(out, "device_bytes", result->device_memory);
    json_set_count(out, "allowance_bytes", result->allowance);
    json_set_count(out, "context", result->context);
    json_object *options = json_set_array(out, "options");
    for (size_t i = 0; i < OPTION_COUNT; i++)
        describe_option(json_append_object(options), request, &result->options[i], result);
    if (result->best)
        json_set_string(out, "best", result->best->name);
    json_object *hints = json_set_array(out, "hints");
    for (const char **hint = hints_for(result); *hint; hint++)
        json_append_string(hints, *hint);
}

static void print_question(const struct fit_request *request, const struct fit_result *result)
{
    struct parallelism split = result->parallelism;

    print_lines(stdout, "", request->source);
    print_field("parameters", "%s, by its %s", count_text(result->parameters).text,
                result->has_weights ? "tensors" : "config");
    if (result->stored.tensors)
        print_field("stored", "%s in %" PRIu64 " tensors", size_text(result->stored.bytes).text,
                    result->stored.tensors);
    print_field("devices", "%u x %s%s%s%s", devices_of(split),
                size_text(result->device_memory).text, request->target.device ? " " : "",
                request->target.device ? request->target.device->name : "",
                request->device_memory ? "" : " (if yours differ, add --device-memory)");
    if (split.data > 1 || split.has_expert_parallel)
        print_field("split", "tensor parallel %u, data parallel %u%s", split.tensor, split.data,
                    split.has_expert_parallel ? ", expert parallel" : "");
    print_field("allowance", "%s on each: the %u%% that %s leaves unused, and %d GiB",
                size_text(result->allowance).text, 100 - server_of(&result->server)->memory_percent,
                result->server.engine ? servers[result->server.engine]->name : "a server",
                RUNTIME_GIB);
    if (server_halves_cache(&result->server))
        print_field("cache", "half of what is left, as the server keeps the rest free");
    print_field("context", "%" PRIu64 " tokens (--context)%s", result->context,
                split.data > 1 ? ", in each data-parallel rank" : "");
    putchar('\n');
}

static const char *verdict_of(const struct fit_option *option)
{
    if (option->obstacle)
        return "unsupported";
    if (option->has_uneven_rows)
        return "cannot be split";
    if (option->doubt)
        return option->fits ? "fits; unconfirmed" : "does not fit; unconfirmed";
    return option->fits ? "fits" : "does not fit";
}

static void print_remarks(const struct fit_result *result, const struct fit_option *option)
{
    const char *remark = option->obstacle ? option->obstacle : option->doubt;

    if (remark && (result->has_experts || !is_w4a8(option->options.scheme)))
        printf("%s %s.\n", option->name, remark);
    if (!option->obstacle && option->server != server_of(&result->server))
        printf("%s is counted for %s, which leaves %u%% unused.\n", option->name,
               option->server->title, 100 - option->server->memory_percent);
}

static void print_options(const struct fit_result *result)
{
    const struct fit_option *half = &result->options[OPTION_BF16];

    printf("%-5s %9s %11s %9s %12s %12s\n", "", "unsplit", "per device", "KV/token", "max context",
           "min devices");
    for (const struct fit_option *option = result->options; option < result->options + OPTION_COUNT;
         option++) {
        char least[16] = "too big";
        if (!option->is_sized)
            continue;
        if (option->least_devices)
            snprintf(least, sizeof least, "%u", option->least_devices);
        printf("%-5s %9s %11s %9s %12" PRIu64 " %12s  %s\n", option->name,
               size_text(option->unsplit_bytes).text, size_text(option->load.weight_bytes).text,
               size_text(option->load.token_bytes).text, option->max_context, least,
               verdict_of(option));
    }
    if (half->load.sequence_bytes)
        printf("In 16 bits, windows and states take up to %s more for each sequence.\n",
               size_text(half->load.sequence_bytes).text);
    for (const struct fit_option *option = result->options; option < result->options + OPTION_COUNT;
         option++)
        print_remarks(result, option);
}

static void print_other_split(const struct fit_request *request, const struct fit_option *option,
                              struct fit_result *result)
{
    const struct other_split *other = &option->other;
    bool is_as_it_is = option == result->best && result->is_best_as_it_is;

    printf("With data and expert parallelism on %u devices, %s %s room for %u x %" PRIu64
           " tokens:\n",
           devices_of(other->parallelism), option->name, option->fits ? "has" : "fits, with",
           other->parallelism.data, other->load.cache_tokens);
    if (option != result->best)
        print_lines(stdout, "  ", command_for(request, option, result));
    print_lines(stdout, "  ", is_as_it_is ? other->source_command : other->serve_command);
}

/* Of the option that is advised, and of the first that only another split fits on these devices. */
static void print_other_splits(const struct fit_request *request, const struct fit_option *advised,
                               struct fit_result *result)
{
    bool seeks_exact = !advised->fits || advised->options.scheme;

    for (const struct fit_option *option = &result->options[OPTION_BF16];
         option < result->options + OPTION_COUNT; option++) {
        bool is_at_hand = devices_of(option->other.parallelism) == request->count;
        if (option->obstacle || !option->other.serve_command)
            continue;
        if (option == advised || (seeks_exact && is_at_hand)) {
            print_other_split(request, option, result);
            seeks_exact = false;
        }
    }
}

static void print_advice(const struct fit_request *request, struct fit_result *result)
{
    const struct fit_option *best = result->best, *least = &result->options[OPTION_W8A8];

    if (least->obstacle)
        least = &result->options[OPTION_F16];
    putchar('\n');
    if (best)
        printf("Best: %s%s\n", best->name,
               result->is_best_as_it_is ? ", which the model is already: serve it as it is." : "");
    else if (least->obstacle)
        puts("This engine and device can run none of these.");
    else if (least->least_devices)
        printf("Nothing fits. With %u device%s, %s would:\n", least->least_devices,
               plural(least->least_devices), least->name);
    else if (least->other.serve_command)
        puts("Nothing fits by tensor parallelism alone.");
    else if (result->parallelism.data > 1)
        puts("Nothing fits. Try a smaller --data-parallel-size, or larger devices.");
    else
        puts("Nothing fits, however it is split. Try a shorter --context, or larger devices.");
    if (!result->is_best_as_it_is && (best || (!least->obstacle && least->least_devices)))
        print_lines(stdout, "  ", command_for(request, best ? best : least, result));
    if (best && !result->is_best_as_it_is)
        print_lines(stdout, "  ", best->serve_command);
    if (best && best->max_size) {
        printf("For less error, give the spare memory to the layers that need it most; the cache "
               "keeps %" PRIu64 " tokens:\n",
               result->context);
        print_lines(stdout, "  ", filling_command(request, best, result));
    }
    print_other_splits(request, best ? best : least, result);
    for (const char **hint = hints_for(result); *hint; hint++)
        printf("%s\n", *hint);
}

int command_fit(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    struct fit_request request = arguments->fit;
    struct fit_result result = { 0 };

    request.source = arguments->operands.items[0];
    request.cache_code = arguments->write.options.cache_code;
    request.target = arguments->write.options.target;
    int status = fit_model(&request, &invocation->resources, &result, err);
    json_object *out = status ? NULL : console_begin_result(invocation->console);
    if (out) {
        describe(out, &request, &result);
    } else if (!status) {
        print_question(&request, &result);
        print_options(&result);
        print_advice(&request, &result);
    }
    arena_free(&result.arena);
    return status;
}
