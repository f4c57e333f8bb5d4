#include <inttypes.h>

#include "src/cli/commands.h"
#include "src/job/calibrate_model.h"

void describe_calibration(json_object *out, const struct calibration_report *report)
{
    json_set_integer(out, "samples", (int64_t)report->samples);
    json_set_integer(out, "tokens", (int64_t)report->tokens);
    json_set_integer(out, "memory_bytes", (int64_t)report->memory_bytes);
    json_set_number(out, "seconds", report->seconds);
}

void print_calibration(const struct calibration_report *report, bool is_estimate)
{
    printf("  %-12s %" PRIu64 " tokens in %" PRIu64 " sample%s", "calibration", report->tokens,
           report->samples, plural(report->samples));
    if (report->seconds > 0)
        printf("; %s%s, in at most %s of memory", is_estimate ? "estimated at " : "",
               duration_text(report->seconds).text, size_text(report->memory_bytes).text);
    putchar('\n');
}

int command_calibrate(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    struct calibrate_request request = { arguments->operands.items[0], arguments->operands.items[1],
                                         arguments->write.evidence.text,
                                         arguments->write.is_dry_run };
    struct calibrate_result result = { 0 };

    if (calibrate_model(&request, &invocation->resources, &result, err))
        return -1;
    console_clear(invocation->console);
    if (arguments->wants_json) {
        json_object *out = must(json_object_new_object());
        json_set_flag(out, "dry_run", request.is_dry_run);
        describe_calibration(out, &result.calibration);
        print_result(invocation->console, out);
    } else if (!arguments->is_quiet || request.is_dry_run) {
        print_headline(request.statistics_path, result.was_finished, request.is_dry_run);
        print_calibration(&result.calibration, request.is_dry_run);
    }
    return 0;
}
