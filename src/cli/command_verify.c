#include <inttypes.h>

#include "src/cli/commands.h"
#include "src/job/verify_folder.h"

enum { FINDINGS_SHOWN = 100 };

static void add_findings(json_object *out, const char *key, const struct findings *findings,
                         enum finding_kind kind)
{
    json_object *list = json_set_array(out, key);

    for (size_t i = 0; i < findings->of[kind].count; i++) {
        json_object *entry = must(json_object_new_object());
        json_set_text(entry, "message", findings->of[kind].items[i]);
        json_object_array_add(list, entry);
    }
}

static void print_json(struct console *console, const struct verify_result *result)
{
    json_object *out = must(json_object_new_object());

    json_set_flag(out, "ok", !result->findings.of[FINDING_PROBLEM].count);
    json_set_integer(out, "tensors", (int64_t)result->tensors);
    json_set_integer(out, "checked_bytes", (int64_t)result->checked_bytes);
    add_findings(out, "problems", &result->findings, FINDING_PROBLEM);
    add_findings(out, "warnings", &result->findings, FINDING_DOUBT);
    print_result(console, out);
}

static void print_findings(const struct findings *findings, enum finding_kind kind,
                           const char *prefix)
{
    size_t count = findings->of[kind].count;

    for (size_t i = 0; i < MIN(count, (size_t)FINDINGS_SHOWN); i++)
        print_lines(stdout, prefix, findings->of[kind].items[i]);
    if (count > FINDINGS_SHOWN)
        printf("%sand %zu more, which --json lists\n", prefix, count - FINDINGS_SHOWN);
}

static void print_report(const char *path, const struct verify_result *result, enum engine engine)
{
    print_findings(&result->findings, FINDING_PROBLEM, "problem: ");
    print_findings(&result->findings, FINDING_DOUBT, "warning: ");
    if (result->findings.of[FINDING_PROBLEM].count)
        return;
    print_lines(stdout, "No problems found in ", path);
    printf("  %-12s %" PRIu64 ", by the rules of %s%s%s\n", "tensors", result->tensors,
           result->format ? format_names[result->format] : "safetensors", engine ? " and " : "",
           engine ? engine_names[engine] : "");
    printf("  %-12s %s%s\n", "checksums",
           result->has_manifest ? size_text(result->checked_bytes).text : "none",
           result->has_manifest ? ", all as in the manifest"
                                : ": there is no manifest, so damaged weights would not show");
}

int command_verify(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    const char *path = arguments->operands.items[0];
    struct target target = arguments->write.options.target;
    struct verify_result result = { 0 };
    int status = verify_folder(path, target, &invocation->resources, &result, err);
    size_t problems = result.findings.of[FINDING_PROBLEM].count;

    console_clear(invocation->console);
    if (!status && arguments->wants_json)
        print_json(invocation->console, &result);
    else if (!status)
        print_report(path, &result, target.engine);
    fflush(stdout);
    if (!status && problems)
        status = fail(err, "%s: %zu problem%s", path, problems, problems > 1 ? "s" : "");
    findings_free(&result.findings);
    return status;
}
