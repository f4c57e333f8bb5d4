/* `quantize --max-kl`: compares the output with the source, as `eval` does. */
#pragma once

#include "src/job/resources.h"
#include "src/text/samples.h"

struct kl_gate {
    bool is_set;
    double most;
    const char *text_path; /* NULL: the built-in text for evaluation */
};

/* Refuses, before any work, what would keep the comparison from running or from meaning anything.
 */
int kl_gate_prepare(const struct kl_gate *gate, const char *source,
                    const struct text_request *calibration, const struct resources *resources,
                    struct error *err);

int kl_gate_measure(const struct kl_gate *gate, const char *source, const char *output,
                    const struct resources *resources, double *kl, struct error *err);
