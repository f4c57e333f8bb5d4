/* Each command runs its job and prints the result on stdout. */
#pragma once

#include "src/cli/arguments.h"
#include "src/cli/console.h"

struct invocation {
    struct arguments *arguments;
    struct resources resources;
    struct console *console;
};

int command_write(const struct invocation *invocation, struct error *err); /* convert, quantize */
int command_calibrate(const struct invocation *invocation, struct error *err);
int command_eval(const struct invocation *invocation, struct error *err);
int command_verify(const struct invocation *invocation, struct error *err);
int command_inspect(const struct invocation *invocation, struct error *err);
int command_fit(const struct invocation *invocation, struct error *err);
