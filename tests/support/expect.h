/* What an output must hold, worked out from its source. This brings in all the other support. */
#pragma once

#include "tests/support/llama.h"
#include "tests/support/output.h"
#include "tests/support/run.h"

#define PROJECTIONS "*_proj"

void expect_layout(const struct tensor *found, enum dtype dtype, struct shape shape);

/* `found` is `source` rounded once to `dtype`, or its very bytes if it had that dtype. */
void expect_cast(const struct tensor *source, const struct tensor *found, enum dtype dtype);

/* `folder` holds the source's parameters and no more: 8-bit and 16-bit floats in `dtype`, the
 * others as they were. Returns what it holds. */
struct model *expect_converted(const struct model *source, const char *folder, enum dtype dtype);

/* Likewise, but modules that match the glob (with ksh's extensions) are rounded to the scheme,
 * and the config ignores exactly the other linear layers. */
struct model *expect_quantized(const struct model *source, const char *folder, const char *scheme,
                               enum dtype dtype, const char *modules);

/* Whether the config's `ignore` covers a module, by compressed-tensors' rules. */
bool is_ignored(const struct model *output, const char *module);

/* Write `source` to "src", run the command with no flags, and check "out" as above. */
struct model *check_convert(const struct model *source);
struct model *check_quantize(const struct model *source, const char *modules);

/* The command refuses "src" with these phrases, and creates nothing. */
void expect_early_refusal(const char *const *words, const char *const *phrases);
#define EXPECT_EARLY_REFUSAL(words, ...) expect_early_refusal(words, LIST(__VA_ARGS__))

void expect_json(json_object *found, const char *wanted);
