#include <inttypes.h>
#include <unistd.h>

#include "src/cli/commands.h"
#include "src/job/inspect_model.h"

enum { BAR_WIDTH = 30 };

static void print_json(struct console *console, const struct inspection *result)
{
    const struct checkpoint *checkpoint = result->checkpoint;
    json_object *out = must(json_object_new_object());

    json_set_text(out, "model_type", json_string(checkpoint->config, "model_type"));
    json_set_text(out, "dialect", checkpoint->dialect.name);
    json_set_integer(out, "tensors", (int64_t)checkpoint->shards.tensors.count);
    json_set_integer(out, "shards", (int64_t)checkpoint->shards.count);
    json_set_integer(out, "bytes", (int64_t)result->bytes);
    json_set_integer(out, "parameters", (int64_t)result->parameters);
    json_set_flag(out, "can_run", !result->why_not_run);
    json_set_flag(out, "can_quantize", !result->why_not_rounded);
    json_set_flag(out, "has_tokenizer", !result->why_no_tokenizer);

    json_object *dtypes = json_set_object(out, "bytes_by_dtype"),
                *kinds = json_set_object(out, "bytes_by_kind");
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (result->by_dtype[dtype])
            json_set_integer(dtypes, dtype_name(dtype), (int64_t)result->by_dtype[dtype]);
    for (enum layer_kind kind = 0; kind < KIND_COUNT; kind++)
        if (result->by_kind[kind])
            json_set_integer(kinds, kind_names[kind], (int64_t)result->by_kind[kind]);
    json_object *side = json_set_array(out, "side_files");
    for (size_t i = 0; i < result->side.count; i++)
        json_object_array_add(side, json_object_new_string(result->side.files[i].name));
    describe_findings(out, &result->findings);
    print_result(console, out);
}

static void print_share(const char *name, uint64_t bytes, uint64_t total)
{
    if (!bytes)
        return;
    double share = (double)bytes / (double)total;
    printf("  %-12s %10s %5.1f%%", name, size_text(bytes).text, 100 * share);
    for (int i = 0; isatty(STDOUT_FILENO) && i < (int)(share * BAR_WIDTH + 0.5); i++)
        fputs(i ? "#" : "  #", stdout);
    putchar('\n');
}

static void print_facts(const struct inspection *result, struct arena *arena)
{
    const struct checkpoint *checkpoint = result->checkpoint;
    const char *model_type = json_string(checkpoint->config, "model_type");
    enum dtype dtype = config_dtype(checkpoint->config);
    struct name_list side = { 0 };

    for (size_t i = 0; i < result->side.count; i++)
        name_list_add(&side, result->side.files[i].name);
    print_lines(stdout, "", checkpoint->path);
    print_lines(stdout, "  family       ", model_type ? model_type : "not stated");
    print_lines(stdout, "  dialect      ",
                checkpoint->dialect.name ? checkpoint->dialect.name : "none stated");
    printf("  %-12s %s\n", "dtype", dtype ? torch_dtype_name(dtype) : "not stated");
    printf("  %-12s %s\n", "parameters", count_text(result->parameters).text);
    printf("  %-12s %s; tensors: %zu, shards: %zu\n", "size", size_text(result->bytes).text,
           checkpoint->shards.tensors.count, checkpoint->shards.count);
    if (result->why_not_rounded)
        print_lines(stdout, "  quantize     ",
                    arena_printf(arena, "no: %s", result->why_not_rounded));
    else if (result->why_not_run)
        print_lines(stdout, "  calibration  ",
                    arena_printf(arena, "no, only --method rtn: %s", result->why_not_run));
    else
        puts("  calibration  yes");
    print_lines(stdout, "  tokenizer    ",
                result->why_no_tokenizer
                    ? arena_printf(arena, "none usable: %s", result->why_no_tokenizer)
                    : "tokenizer.json");
    print_lines(stdout, "  side files   ", side.count ? side.text : "none");
}

static void print_report(struct inspection *result)
{
    print_facts(result, &result->findings.arena);
    if (result->bytes) {
        puts("\nBy dtype");
        for (enum dtype dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++)
            print_share(dtype_name(dtype), result->by_dtype[dtype], result->bytes);
        puts("\nBy kind of layer");
        for (enum layer_kind kind = 0; kind < KIND_COUNT; kind++)
            print_share(kind_names[kind], result->by_kind[kind], result->bytes);
    }
    putchar('\n');
    print_findings(&result->findings);
    if (!result->findings.of[FINDING_PROBLEM].count)
        puts("No problems in the headers. `requant verify` also reads the scales and checksums.");
}

int command_inspect(const struct invocation *invocation, struct error *err)
{
    const char *path = invocation->arguments->operands.items[0];
    struct inspection result = { 0 };
    int status = inspect_model(path, &invocation->resources, &result, err);

    if (!status && invocation->arguments->wants_json)
        print_json(invocation->console, &result);
    else if (!status)
        print_report(&result);
    status = status ? status : fail_on_problems(path, &result.findings, err);
    inspection_free(&result);
    return status;
}
