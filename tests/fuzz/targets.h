/* What is fuzzed. Each target has its seeds and findings in the folder of its name in inputs/. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* NULL if there is none. */
const struct fuzz_target *fuzz_target_named(const char *name);

/* Runs a bundle in a scratch folder, and yields whether it was accepted. Aborts on a refusal
 * without a message, and after far more CPU time than any small input needs. */
bool fuzz_target_run(const struct fuzz_target *target, const void *bytes, size_t size);
