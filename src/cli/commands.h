/* Each command runs its job and prints the result on stdout. */
#pragma once

#include "src/cli/arguments.h"
#include "src/cli/console.h"

struct invocation {
    struct arguments *arguments;
    struct resources resources;
    struct console *console;
};

/* `convert` and `quantize` */
int command_write(const struct invocation *invocation, struct error *err);
int command_calibrate(const struct invocation *invocation, struct error *err);
int command_eval(const struct invocation *invocation, struct error *err);
int command_verify(const struct invocation *invocation, struct error *err);
int command_inspect(const struct invocation *invocation, struct error *err);
int command_fit(const struct invocation *invocation, struct error *err);

/* Parts of results that several commands print. */
void print_headline(const char *path, bool was_finished, bool is_dry_run);
void describe_calibration(json_object *out, const struct calibration_report *report);
void print_calibration(const struct calibration_report *report, bool is_estimate);
void print_serving(const struct write_request *request, const struct write_result *result);
void describe_findings(json_object *out, const struct findings *findings);
void print_findings(const struct findings *findings);
int fail_on_problems(const char *path, const struct findings *findings, struct error *err);
