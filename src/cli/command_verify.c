#include <inttypes.h>

#include "src/cli/commands.h"
#include "src/job/verify_folder.h"

static void print_json(struct console *console, const struct verify_result *result)
{
    json_object *out = must(json_object_new_object());

    json_set_integer(out, "tensors", (int64_t)result->tensors);
    json_set_integer(out, "checked_bytes", (int64_t)result->checked_bytes);
    describe_findings(out, &result->findings);
    print_result(console, out);
}

static void print_report(const char *path, const struct verify_result *result)
{
    print_findings(&result->findings);
    if (result->findings.of[FINDING_PROBLEM].count)
        return;
    print_lines(stdout, "No problems found in ", path);
    printf("  %-12s %" PRIu64 ", by the rules of %s%s%s\n", "tensors", result->tensors,
           result->format ? format_name(result->format) : "safetensors",
           result->engine ? " and " : "", result->engine ? engine_names[result->engine] : "");
    if (result->has_manifest)
        printf("  %-12s %s, all as in the manifest\n", "checksums",
               size_text(result->checked_bytes).text);
}

int command_verify(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    const char *path = arguments->operands.items[0];
    struct target target = arguments->write.options.target;
    struct verify_result result = { 0 };
    int status = verify_folder(path, target, &invocation->resources, &result, err);

    console_clear(invocation->console);
    if (!status && arguments->wants_json)
        print_json(invocation->console, &result);
    else if (!status)
        print_report(path, &result);
    status = status ? status : fail_on_problems(path, &result.findings, err);
    findings_free(&result.findings);
    return status;
}
