#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "formats/config.h"
#include "src/cli/commands.h"

#define OTHER_TENSORS "norms, biases and other tensors"

/* They add up to "parameters". */
static void describe_parameters(json_object *out, const struct write_result *result)
{
    json_object *by_scheme = json_set_object(out, "parameters_by_scheme");
    json_object *roles = json_set_object(out, "float_parameters");

    for (size_t i = 0; i < MAX_SCHEMES; i++) {
        uint64_t parameters =
            result->by_scheme[i].parameters + (!i ? result->other_tensors.parameters : 0);
        if (parameters)
            json_set_integer(by_scheme, scheme_name(result->by_scheme[i].scheme),
                             (int64_t)parameters);
    }
    for (enum role role = 0; role < ROLE_COUNT; role++)
        if (result->float_by_role[role].linears)
            json_set_integer(roles, role_names[role],
                             (int64_t)result->float_by_role[role].parameters);
    if (result->other_tensors.linears)
        json_set_integer(roles, OTHER_TENSORS, (int64_t)result->other_tensors.parameters);
}

static void print_json(struct console *console, const struct write_request *request,
                       const struct write_result *result)
{
    json_object *out = must(json_object_new_object());

    json_set_flag(out, "dry_run", request->is_dry_run);
    json_set_string(out, "dtype", torch_dtype_name(result->dtype));
    json_set_integer(out, "input_bytes", (int64_t)result->input_bytes);
    json_set_integer(out, "output_bytes", (int64_t)result->output_bytes);
    json_set_integer(out, "disk_bytes", (int64_t)result->disk_bytes);
    json_set_integer(out, "pending_bytes", (int64_t)result->pending_bytes);
    json_set_integer(out, "tensors", (int64_t)result->tensors);
    json_set_integer(out, "shards", (int64_t)result->shards);
    json_set_integer(out, "parameters", (int64_t)result->parameters);
    json_set_integer(out, "threads", result->workers);
    json_set_integer(out, "memory_bytes",
                     (int64_t)MAX(result->memory_bytes, result->calibration.memory_bytes));
    json_set_number(out, "seconds", result->seconds);

    json_object *linears = json_set_object(out, "layers");
    for (size_t i = 0; i < MAX_SCHEMES; i++)
        if (result->by_scheme[i].linears)
            json_set_integer(linears, scheme_name(result->by_scheme[i].scheme),
                             (int64_t)result->by_scheme[i].linears);
    if (result->method) {
        json_set_string(out, "method", method_names[result->method]);
        describe_parameters(out, result);
    }
    if (result->serving[0])
        json_set_text(out, "serve_command", result->serving[0]);
    if (result->format)
        json_set_string(out, "format", format_name(result->format));
    json_object *demoted = result->method ? json_set_array(out, "not_static") : NULL;
    for (size_t i = 0; i < result->demoted.count; i++)
        json_object_array_add(demoted, json_object_new_string(result->demoted.items[i]));
    if (result->calibration.tokens)
        describe_calibration(json_set_object(out, "calibration"), &result->calibration);
    json_set_flag(out, "published",
                  result->was_finished || (!request->is_dry_run && !result->missing_shards));
    if (request->part.count) {
        json_set_integer(out, "part", request->part.number);
        json_set_integer(out, "parts", request->part.count);
        json_set_integer(out, "missing_shards", (int64_t)result->missing_shards);
    }
    if (result->packed_bytes) {
        json_set_integer(out, "compressed_bytes", (int64_t)result->packed_bytes);
        json_set_number(out, "compression_ratio",
                        (double)result->packed_bytes / (double)result->unpacked_bytes);
    }
    print_result(console, out);
}

static void print_linears(const struct write_result *result)
{
    const char *label = "float";

    for (const struct scheme *scheme = schemes; scheme->name; scheme++) {
        const struct linear_tally *tally = &result->by_scheme[scheme_number(scheme)];
        if (tally->linears)
            printf("  %-12s %" PRIu64 " layers, %.1f%% of the parameters\n", scheme_name(scheme),
                   tally->linears, 100.0 * (double)tally->parameters / (double)result->parameters);
    }
    for (enum role role = 0; role <= ROLE_COUNT; role++) {
        const struct linear_tally *tally =
            role < ROLE_COUNT ? &result->float_by_role[role] : &result->other_tensors;
        if (!tally->linears)
            continue;
        printf("  %-12s %s: %" PRIu64 ", %.1f%%\n", label,
               role < ROLE_COUNT ? role_names[role] : OTHER_TENSORS, tally->linears,
               100.0 * (double)tally->parameters / (double)result->parameters);
        label = "";
    }
}

/* Few enough are named whole. More are grouped: "down_proj in layers 1, 2, 7". */
static void print_demoted(const struct write_result *result)
{
    enum { NAMED_WHOLE = 8 };
    const char **names = result->demoted.items, *label = "  not static   ",
               *indent = "               ";
    struct arena arena = { 0 };
    struct table printed = { 0 };

    for (size_t i = 0; i < result->demoted.count; i++) {
        const char *kind = last_part(names[i], '.');
        if (result->demoted.count <= NAMED_WHOLE) {
            print_lines(stdout, i ? indent : label, names[i]);
        } else if (!table_add(&printed, kind, kind)) {
            struct text_stream line;
            fprintf(text_stream_open(&line), "%s in layers", kind);
            for (size_t k = i; k < result->demoted.count; k++)
                if (text_is(last_part(names[k], '.'), kind))
                    fprintf(line.file, "%s %ld", k > i ? "," : "",
                            strtol(names[k] + strcspn(names[k], "0123456789"), NULL, 10));
            print_lines(stdout, i ? indent : label, text_stream_close(&line, &arena));
        }
    }
    table_free(&printed);
    arena_free(&arena);
}

void print_headline(const char *path, bool was_finished, bool is_dry_run)
{
    print_lines(stdout,
                was_finished ? "Already finished: "
                : is_dry_run ? "Dry run; would write "
                             : "Wrote ",
                path);
}

static void print_summary(const struct write_request *request, const struct write_result *result)
{
    double writing_seconds = result->seconds - result->calibration.seconds;

    if (result->missing_shards)
        print_lines(stdout, "Wrote this part's share of ", request->destination);
    else
        print_headline(request->destination, result->was_finished, request->is_dry_run);
    if (request->part.count)
        printf("  %-12s %u of %u, with %s to write\n", "part", request->part.number,
               request->part.count, size_text(result->pending_bytes).text);
    printf("  %-12s %s, from %s\n", "size", size_text(result->output_bytes).text,
           size_text(result->input_bytes).text);
    printf("  %-12s tensors: %" PRIu64 ", shards: %" PRIu64 ", copied files: %" PRIu64 "\n",
           "contents", result->tensors, result->shards, result->side_files);
    if (result->packed_bytes)
        printf("  %-12s %s, %.1f%% of the shards' size\n", "compressed",
               size_text(result->packed_bytes).text,
               100.0 * (double)result->packed_bytes / (double)result->unpacked_bytes);
    printf("  %-12s %s\n", "dtype", torch_dtype_name(result->dtype));
    if (result->format)
        printf("  %-12s %s\n", "format", format_name(result->format));
    if (result->method)
        printf("  %-12s %s\n", "method", method_names[result->method]);
    if (result->calibration.tokens)
        print_calibration(&result->calibration, result->is_upper_bound);
    print_linears(result);
    print_demoted(result);
    if (result->is_upper_bound && result->has_static)
        puts("               (a guess: calibration will show which layers can be static)");
    if (request->is_dry_run)
        printf("  %-12s at most %s, with --threads %u\n", "memory",
               size_text(MAX(result->memory_bytes, result->calibration.memory_bytes)).text,
               result->workers);
    else if (result->pending_bytes)
        printf("  %-12s %s, writing %s/s\n", "time", duration_text(result->seconds).text,
               size_text((uint64_t)((double)result->pending_bytes / writing_seconds)).text);
    if (result->missing_shards)
        printf("  %-12s other parts have %" PRIu64
               " shard%s to go; if the last does not publish, a run without --part will\n",
               "unfinished", result->missing_shards, plural(result->missing_shards));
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
    console_clear(invocation->console);
    sort_names(result.demoted.items, result.demoted.count);
    if (!status && arguments->wants_json)
        print_json(invocation->console, &request, &result);
    else if (!status && (!arguments->is_quiet || request.is_dry_run))
        print_summary(&request, &result);
    write_result_free(&result);
    return status;
}
