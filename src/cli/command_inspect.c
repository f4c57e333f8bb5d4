/* `inspect` and `verify` */
#include <inttypes.h>

#include "formats/tokenizer/tokenizer.h"
#include "src/cli/commands.h"
#include "src/job/inspect_model.h"
#include "src/job/verify_folder.h"

enum { FINDINGS_SHOWN = 100 };

static void describe_findings(json_object *out, const struct findings *findings)
{
    static const char *const keys[FINDING_KINDS] = { "problems", "warnings", "unchecked" };

    json_set_flag(out, "ok", !findings->of[FINDING_PROBLEM].count);
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        json_object *list = json_set_array(out, keys[kind]);
        for (size_t i = 0; i < findings->of[kind].count; i++)
            json_set_text(json_append_object(list), "message", findings->of[kind].items[i].text);
    }
}

static void print_findings(const struct findings *findings)
{
    static const char *const prefixes[FINDING_KINDS] = { "problem: ", "warning: ",
                                                         "not checked: " };

    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        size_t count = findings->of[kind].count;
        for (size_t i = 0; i < MIN(count, (size_t)FINDINGS_SHOWN); i++)
            print_lines(stdout, prefixes[kind], findings->of[kind].items[i].text);
        if (count > FINDINGS_SHOWN)
            printf("%sand %zu more, which --json lists\n", prefixes[kind], count - FINDINGS_SHOWN);
    }
}

static int fail_on_problems(const char *path, const struct findings *findings, struct error *err)
{
    size_t count = findings->of[FINDING_PROBLEM].count;

    return count ? fail(err, "%s: %zu problem%s", path, count, plural(count)) : 0;
}

static void describe_inspection(json_object *out, const struct inspection *result)
{
    const struct checkpoint *checkpoint = result->checkpoint;

    json_set_text(out, "model_type", json_string(checkpoint->config, "model_type"));
    json_set_text(out, "dialect", checkpoint->dialect.name);
    json_set_count(out, "tensors", checkpoint->shards.tensors.count);
    json_set_count(out, "shards", checkpoint->shards.count);
    json_set_count(out, "bytes", result->bytes);
    json_set_count(out, "parameters", result->parameters);
    json_set_flag(out, "can_run", !result->why_not_run);
    json_set_flag(out, "can_quantize", !result->why_not_rounded);
    json_set_flag(out, "has_tokenizer", !result->why_no_tokenizer);

    json_object *dtypes = json_set_object(out, "bytes_by_dtype"),
                *kinds = json_set_object(out, "bytes_by_kind");
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (result->by_dtype[dtype])
            json_set_count(dtypes, dtype_name(dtype), result->by_dtype[dtype]);
    for (enum layer_kind kind = 0; kind < KIND_COUNT; kind++)
        if (result->by_kind[kind])
            json_set_count(kinds, kind_names[kind], result->by_kind[kind]);
    json_object_object_add(out, "parameters_by_encoding", json_object_get(result->encodings));
    json_object *side = json_set_array(out, "side_files");
    for (size_t i = 0; i < result->side.count; i++)
        json_append_string(side, result->side.files[i].name);
    describe_findings(out, &result->findings);
}

static void print_share(const char *name, uint64_t bytes, uint64_t total)
{
    if (!bytes)
        return;
    double share = (double)bytes / (double)total;
    printf("  %-12s %10s %5.1f%%", name, size_text(bytes).text, 100 * share);
    end_with_bar(share);
}

static void print_facts(const struct inspection *result)
{
    const struct checkpoint *checkpoint = result->checkpoint;
    const char *model_type = json_string(checkpoint->config, "model_type");
    enum dtype dtype = config_dtype(checkpoint->config);
    struct name_list side = { 0 };

    for (size_t i = 0; i < result->side.count; i++)
        name_list_add(&side, result->side.files[i].name);
    print_lines(stdout, "", checkpoint->path);
    print_field("family", "%s", model_type ? model_type : "not stated");
    print_field("dialect", "%s",
                checkpoint->dialect.name ? checkpoint->dialect.name : "none stated");
    for (struct lh_entry *at = json_members(result->encodings); at; at = at->next)
        print_field("encoding", "%s: %s parameters", (const char *)lh_entry_k(at),
                    count_text(json_object_get_uint64(lh_entry_v(at))).text);
    print_field("dtype", "%s", dtype ? torch_dtype_name(dtype) : "not stated");
    print_field("parameters", "%s", count_text(result->parameters).text);
    print_field("size", "%s; tensors: %zu, shards: %zu", size_text(result->bytes).text,
                checkpoint->shards.tensors.count, checkpoint->shards.count);
    if (result->why_not_rounded)
        print_field("quantize", "no: %s", result->why_not_rounded);
    else if (result->why_not_run)
        print_field("calibration", "no, only --method rtn: %s", result->why_not_run);
    else
        print_field("calibration", "yes");
    if (result->why_no_tokenizer)
        print_field("tokenizer", "none usable: %s", result->why_no_tokenizer);
    else
        print_field("tokenizer", "%s", tokenizer_file_in(checkpoint->folder));
    print_field("side files", "%s", side.count ? side.text : "none");
}

static void print_inspection(const struct inspection *result)
{
    print_facts(result);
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

    if (!status) {
        json_object *out = console_begin_result(invocation->console);
        if (out)
            describe_inspection(out, &result);
        else
            print_inspection(&result);
        status = fail_on_problems(path, &result.findings, err);
    }
    inspection_free(&result);
    return status;
}

static void describe_verification(json_object *out, const struct verify_result *result)
{
    json_set_count(out, "tensors", result->tensors);
    json_set_count(out, "checked_bytes", result->checked_bytes);
    describe_findings(out, &result->findings);
}

static void print_verification(const char *path, const struct verify_result *result)
{
    print_findings(&result->findings);
    if (result->findings.of[FINDING_PROBLEM].count)
        return;
    print_lines(stdout, "No problems found in ", path);
    print_field("tensors", "%" PRIu64 ", by the rules of %s%s%s", result->tensors,
                result->format ? format_name(result->format) : "safetensors",
                result->engine ? " and " : "", result->engine ? servers[result->engine]->name : "");
    if (result->has_manifest)
        print_field("checksums", "%s, all as in the manifest",
                    size_text(result->checked_bytes).text);
}

int command_verify(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    const char *path = arguments->operands.items[0];
    struct target target = arguments->write.options.target;
    struct verify_result result = { 0 };
    int status = verify_folder(path, target, &invocation->resources, &result, err);

    if (!status) {
        json_object *out = console_begin_result(invocation->console);
        if (out)
            describe_verification(out, &result);
        else
            print_verification(path, &result);
        status = fail_on_problems(path, &result.findings, err);
    }
    findings_free(&result.findings);
    return status;
}
