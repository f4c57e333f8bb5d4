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
