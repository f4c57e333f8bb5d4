/* `convert`, `quantize` and `calibrate` */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "formats/config.h"
#include "src/cli/commands.h"
#include "src/job/calibrate_model.h"

#define BY_RECIPE "projections that the vendor's recipe leaves float"
#define OTHER_TENSORS "norms, biases and other tensors"

static void describe_calibration(json_object *out, const struct calibration_report *report)
{
    json_set_count(out, "samples", report->samples);
    json_set_count(out, "tokens", report->tokens);
    json_set_count(out, "memory_bytes", report->memory_bytes);
    json_set_string(out, "precision", report->precision == PRECISION_BF16 ? "bf16" : "fp32");
    json_set_number(out, "seconds", report->seconds);
}

static void print_calibration(const struct calibration_report *report, bool is_estimate)
{
    printf("  %-12s %" PRIu64 " tokens in %" PRIu64 " sample%s", "calibration", report->tokens,
           report->samples, plural(report->samples));
    if (report->seconds > 0)
        printf("; %s%s, in at most %s of memory", is_estimate ? "estimated at " : "",
               duration_text(report->seconds).text, size_text(report->memory_bytes).text);
    putchar('\n');
}

/* They add up to "parameters". */
static void describe_parameters(json_object *out, const struct write_result *result)
{
    json_object *by_scheme = json_set_object(out, "parameters_by_scheme");
    json_object *roles = json_set_object(out, "float_parameters");

    for (size_t i = 0; i < MAX_SCHEMES; i++) {
        uint64_t parameters =
            result->by_scheme[i].parameters + (!i ? result->other_tensors.parameters : 0);
        if (parameters)
            json_set_count(by_scheme, scheme_name(result->by_scheme[i].scheme), parameters);
    }
    for (enum role role = 0; role < ROLE_COUNT; role++)
        if (result->float_by_role[role].linears)
            json_set_count(roles, role_names[role], result->float_by_role[role].parameters);
    if (result->float_by_recipe.linears)
        json_set_count(roles, BY_RECIPE, result->float_by_recipe.parameters);
    if (result->other_tensors.linears)
        json_set_count(roles, OTHER_TENSORS, result->other_tensors.parameters);
}

static void describe(json_object *out, const struct write_request *request,
                     const struct write_result *result)
{
    json_set_flag(out, "dry_run", request->is_dry_run);
    json_set_string(out, "dtype", torch_dtype_name(result->dtype));
    json_set_count(out, "input_bytes", result->input_bytes);
    json_set_count(out, "output_bytes", result->output_bytes);
    json_set_count(out, "shard_bytes", result->shard_bytes);
    json_set_count(out, "disk_bytes", result->disk_bytes);
    json_set_count(out, "pending_bytes", result->pending_bytes);
    json_set_count(out, "tensors", result->tensors);
    json_set_count(out, "shards", result->shards);
    json_set_count(out, "parameters", result->parameters);
    json_set_integer(out, "threads", result->workers);
    json_set_count(out, "memory_bytes",
                   MAX(result->memory_bytes, result->calibration.memory_bytes));
    json_set_number(out, "seconds", result->seconds);

    json_object *linears = json_set_object(out, "layers");
    for (size_t i = 0; i < MAX_SCHEMES; i++)
        if (result->by_scheme[i].linears)
            json_set_count(linears, scheme_name(result->by_scheme[i].scheme),
                           result->by_scheme[i].linears);
    if (result->method) {
        json_set_string(out, "method", method_names[result->method]);
        describe_parameters(out, result);
    }
    if (result->serving[0])
        json_set_text(out, "serve_command", result->serving[0]);
    if (result->compression)
        json_set_text(out, "compress_command", result->compression);
    if (result->group_size)
        json_set_count(out, "group_size", result->group_size);
    if (result->cache_code)
        json_set_string(out, "kv_cache", cache_code_names[result->cache_code]);
    if (result->format)
        json_set_string(out, "format", format_name(result->format));
    json_object *demoted = result->method ? json_set_array(out, "not_static") : NULL;
    for (size_t i = 0; i < result->demoted.count; i++)
        json_append_string(demoted, result->demoted.items[i]);
    json_object *raised = result->method ? json_set_object(out, "raised") : NULL;
    for (size_t i = 0; i < result->raised.count; i++)
        json_set_string(raised, result->raised.items[i].group,
                        scheme_name(result->raised.items[i].scheme));
    if (result->has_kl)
        json_set_number(out, "kl", result->kl);
    if (result->calibration.tokens)
        describe_calibration(json_set_object(out, "calibration"), &result->calibration);
    json_set_flag(out, "published",
                  result->was_finished || (!request->is_dry_run && !result->missing_shards));
    if (request->part.count) {
        json_set_integer(out, "part", request->part.number);
        json_set_integer(out, "parts", request->part.count);
        json_set_count(out, "missing_shards", result->missing_shards);
    }
    if (result->compressed_bytes) {
        json_set_count(out, "compressed_bytes", result->compressed_bytes);
        json_set_number(out, "compression_ratio",
                        (double)result->compressed_bytes / (double)result->uncompressed_bytes);
    }
}

static double percent_of(const struct write_result *result, const struct linear_tally *tally)
{
    return 100.0 * (double)tally->parameters / (double)result->parameters;
}

/* Returns the label for the next line. */
static const char *print_floats(const struct write_result *result, const char *label,
                                const char *kind, const struct linear_tally *tally)
{
    if (!tally->linears)
        return label;
    print_field(label, "%s: %" PRIu64 ", %.1f%%", kind, tally->linears, percent_of(result, tally));
    return "";
}

static void print_linears(const struct write_result *result)
{
    const char *label = "float";

    for (const struct scheme *scheme = schemes; scheme->name; scheme++) {
        const struct linear_tally *tally = &result->by_scheme[scheme_number(scheme)];
        if (tally->linears)
            print_field(scheme->name, "%" PRIu64 " layers, %.1f%% of the parameters",
                        tally->linears, percent_of(result, tally));
    }
    label = print_floats(result, label, BY_RECIPE, &result->float_by_recipe);
    for (enum role role = 0; role < ROLE_COUNT; role++)
        label = print_floats(result, label, role_names[role], &result->float_by_role[role]);
    print_floats(result, label, OTHER_TENSORS, &result->other_tensors);
}

/* Few enough are named whole. More are grouped: "down_proj in layers 1, 2, 7". */
static void print_names(const char *title, const char *const *names, size_t count)
{
    enum { NAMED_WHOLE = 8 };
    struct arena arena = { 0 };
    struct table printed = { 0 };

    for (size_t i = 0; i < count; i++) {
        const char *kind = last_part(names[i], '.'), *label = i ? "" : title;
        if (count <= NAMED_WHOLE) {
            print_field(label, "%s", names[i]);
        } else if (!table_add(&printed, kind, kind)) {
            struct text_stream line;
            fprintf(text_stream_open(&line), "%s in layers", kind);
            for (size_t k = i; k < count; k++)
                if (text_is(last_part(names[k], '.'), kind))
                    fprintf(line.file, "%s %ld", k > i ? "," : "",
                            strtol(names[k] + strcspn(names[k], "0123456789"), NULL, 10));
            print_field(label, "%s", text_stream_close(&line, &arena));
        }
    }
    table_free(&printed);
    arena_free(&arena);
}

static void print_raised(const struct write_request *request, const struct write_result *result)
{
    struct arena arena = { 0 };
    const char **names = arena_allocate(&arena, result->raised.count, sizeof *names);

    for (size_t number = 0; number < MAX_SCHEMES; number++) {
        size_t count = 0;
        for (size_t i = 0; i < result->raised.count; i++)
            if (scheme_number(result->raised.items[i].scheme) == number)
                names[count++] = result->raised.items[i].group;
        sort_names(names, count);
        print_names(arena_printf(&arena, "to %s", scheme_name(result->by_scheme[number].scheme)),
                    names, count);
    }
    if (result->raised.count && !request->options.max_size)
        print_field("",
                    "(rounding these inputs would be much of all the error; --layer overrides)");
    else if (request->options.max_size && result->is_upper_bound)
        print_field("", "(a guess: calibration will show which layers to raise)");
    else if (request->options.max_size && !result->raised.count)
        print_field("raised", "nothing: no layer that the server can mix would gain, and fit");
    arena_free(&arena);
}

static void print_headline(const char *path, bool was_finished, bool is_dry_run)
{
    print_lines(stdout,
                was_finished ? "Already finished: "
                : is_dry_run ? "Dry run; would write "
                             : "Wrote ",
                path);
}

static void print_serving(const struct write_request *request, const struct write_result *result)
{
    const char *path = request->destination;
    struct arena arena = { 0 };

    if (request->options.compresses)
        print_field("unpack", "zstd -d --rm %s/*.safetensors.zst", shell_quoted(path, &arena));
    if (result->compression) {
        print_field("next step", "%s", result->compression);
        print_field("", "(from the server's source, on as many 310P as will serve its result, "
                        "which is smaller)");
    }
    for (size_t i = 0; i < COUNT_OF(result->serving) && result->serving[i]; i++)
        print_field(i ? "" : "serve", "%s", result->serving[i]);
    if (result->limits_context)
        print_field("", "(`requant fit` says how far your devices let --max-model-len rise)");
    if (result->dtype == DTYPE_BF16 && !result->target.device &&
        server_of(&result->target)->format == FORMAT_ASCEND)
        print_field("note", "the 310P (Atlas 300I) and the 910A have no BF16: for them, add "
                            "--device");
    arena_free(&arena);
}

static void print_summary(const struct write_request *request, const struct write_result *result)
{
    double writing_seconds = result->seconds - result->calibration.seconds;

    if (result->missing_shards)
        print_lines(stdout, "Wrote this part's share of ", request->destination);
    else
        print_headline(request->destination, result->was_finished, request->is_dry_run);
    if (request->part.count)
        print_field("part", "%u of %u, with %s to write", request->part.number, request->part.count,
                    size_text(result->pending_bytes).text);
    print_field("size", "%s, from %s", size_text(result->output_bytes).text,
                size_text(result->input_bytes).text);
    print_field("contents", "tensors: %" PRIu64 ", shards: %" PRIu64 ", copied files: %" PRIu64,
                result->tensors, result->shards, result->side_files);
    if (result->compressed_bytes)
        print_field("compressed", "%s, %.1f%% of the shards' size",
                    size_text(result->compressed_bytes).text,
                    100.0 * (double)result->compressed_bytes / (double)result->uncompressed_bytes);
    print_field("dtype", "%s", torch_dtype_name(result->dtype));
    if (result->format)
        print_field("format", "%s", format_name(result->format));
    if (result->method)
        print_field("method", "%s", method_names[result->method]);
    if (result->group_size)
        print_field("group size", "%" PRIu64, result->group_size);
    if (result->cache_code)
        print_field("KV cache", "%s", cache_code_names[result->cache_code]);
    if (result->calibration.tokens)
        print_calibration(&result->calibration, result->is_upper_bound);
    print_linears(result);
    print_names("not static", result->demoted.items, result->demoted.count);
    print_raised(request, result);
    if (result->has_kl)
        print_field("KL", "%g from the source, within --max-kl", result->kl);
    if (result->is_upper_bound && result->has_static)
        print_field("", "(a guess: calibration will show which layers can be static)");
    if (request->is_dry_run)
        print_field("memory", "at most %s, with --threads %u",
                    size_text(MAX(result->memory_bytes, result->calibration.memory_bytes)).text,
                    result->workers);
    else if (result->pending_bytes)
        print_field("time", "%s, writing %s/s", duration_text(result->seconds).text,
                    size_text((uint64_t)((double)result->pending_bytes / writing_seconds)).text);
    if (result->missing_shards)
        print_field("unfinished",
                    "other parts have %" PRIu64
                    " shard%s to go; if the last does not publish, a run without --part will",
                    result->missing_shards, plural(result->missing_shards));
    else
        print_serving(request, result);
}

int command_write(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    struct write_request request = arguments->write;
    struct write_result result;

    request.source = arguments->operands.items[0];
    request.destination = arguments->operands.items[1];
    int status = write_model(&request, &invocation->resources, &result, err);
    if (!status) {
        json_object *out = console_begin_result(invocation->console);
        sort_names(result.demoted.items, result.demoted.count);
        if (out)
            describe(out, &request, &result);
        else if (!invocation->console->is_quiet || request.is_dry_run)
            print_summary(&request, &result);
    }
    write_result_free(&result);
    return status;
}

int command_calibrate(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    struct calibrate_request request = { arguments->operands.items[0],
                                         arguments->operands.items[1],
                                         arguments->write.calibration.text,
                                         arguments->write.is_dry_run,
                                         arguments->measures_closely,
                                         arguments->write.options.precision,
                                         arguments->write.calibration.save_seconds };
    struct calibrate_result result = { 0 };

    if (calibrate_model(&request, &invocation->resources, &result, err))
        return -1;
    json_object *out = console_begin_result(invocation->console);
    if (out) {
        json_set_flag(out, "dry_run", request.is_dry_run);
        describe_calibration(out, &result.calibration);
    } else if (!invocation->console->is_quiet || request.is_dry_run) {
        print_headline(request.statistics_path, result.was_finished, request.is_dry_run);
        print_calibration(&result.calibration, request.is_dry_run);
    }
    return 0;
}
