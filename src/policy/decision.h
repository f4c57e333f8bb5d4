/* What becomes of a linear, and why. */
#pragma once

#include "quant/scheme.h"

enum reason {
    REASON_DEFAULT,   /* --scheme for a projection, and float for any other role */
    REASON_SOURCE,    /* as an INT8 source has it */
    REASON_CHOSEN,    /* --skip or --layer names it, or one that servers fuse with it */
    REASON_NEIGHBOUR, /* a server may fuse it with an unrecognised linear */
    REASON_SERVER,    /* the server takes it only in float */
    REASON_RECIPE,    /* the vendors' recipes for the family leave it float */
    REASON_MTP,       /* an MTP layer is not calibrated, and the server cannot mix schemes */
    REASON_MOE,       /* a model with experts is static only in attention */
    REASON_RAISED,    /* its effect on the output is worth the bytes */

    /* For a linear that was to be static. */
    REASON_NOT_MEASURED,   /* calibration does not reach its input */
    REASON_ERROR_TOO_HIGH, /* as measured, or before calibration as guessed */
    REASON_PINNED,         /* it is, but the server has no other way: so it stays static */
};

struct decision {
    const struct scheme *scheme; /* NULL for float */
    enum reason reason;
};

/* Whether the linear was to be static, and is not. */
static inline bool is_demoted(enum reason reason)
{
    return reason == REASON_NOT_MEASURED || reason == REASON_ERROR_TOO_HIGH;
}
