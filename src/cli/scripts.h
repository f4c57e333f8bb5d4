/* The command lines of the scripts that requant replaces: DeepSeek's fp8_cast_bf16.py, and
 * msModelSlim's quant_deepseek_w8a8.py, quant_qwen.py and quantifier.py. */
#pragma once

#include "base/report.h"
#include "base/text.h"

/* If the words after `command` have a flag of those scripts, returns them in our own spelling, and
 * says so. Otherwise returns them as they are. NULL on failure. */
char **translate_script_flags(const char *command, char **words, struct arena *arena,
                              struct reporter *reporter, struct error *err);

void offer_script_flags(struct suggestion *suggestion);
