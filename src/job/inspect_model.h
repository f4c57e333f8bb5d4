/* The job behind `inspect`. It reads headers and side files, and no tensor. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/side_files.h"
#include "src/job/resources.h"
#include "src/target/findings.h"

enum layer_kind {
    KIND_EXPERTS,
    KIND_MLP,
    KIND_ATTENTION,
    KIND_EMBEDDING,
    KIND_HEAD,
    KIND_ROUTER,
    KIND_PREDICTOR,
    KIND_TOWER,
    KIND_NORM,
    KIND_OTHER,
    KIND_COUNT
};

extern const char *const kind_names[KIND_COUNT];

/* Starts zeroed. Free it even after a failure. */
struct inspection {
    struct checkpoint *checkpoint; /* with whatever could be read */
    struct side_files side;
    struct findings findings;
    uint64_t parameters, bytes;
    uint64_t by_dtype[DTYPE_COUNT], by_kind[KIND_COUNT]; /* bytes */
    json_object *encodings; /* the number of parameters in each, by its description */
    const char *why_not_run, *why_no_tokenizer; /* NULL if calibration has what it needs */
    const char *why_not_rounded;                /* NULL if `quantize` takes it, at least with rtn */
};

/* Fails only if it cannot look; what it finds is in the result. */
int inspect_model(const char *path, const struct resources *resources, struct inspection *result,
                  struct error *err);
void inspection_free(struct inspection *result);
