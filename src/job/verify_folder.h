/* The job behind `verify`. */
#pragma once

#include "src/job/resources.h"
#include "src/target/target.h"

/* Starts zeroed. Free its findings even after a failure. */
struct verify_result {
    struct findings findings;
    enum format format;
    enum engine engine; /* given, or implied by the device */
    bool has_manifest;
    uint64_t checked_bytes, tensors;
};

/* Fails only if it cannot look; what it finds is in the result. */
int verify_folder(const char *path, struct target target, const struct resources *resources,
                  struct verify_result *result, struct error *err);
