/* How a linear layer is computed. Quantized weights have one scale per output row. */
#pragma once

enum scheme {
    SCHEME_FLOAT,
    SCHEME_W8A8,        /* INT8 weights; INT8 inputs, scaled per token at run time */
    SCHEME_W8A8_STATIC, /* the same, with inputs on one calibrated grid */
    SCHEME_W8A16,       /* INT8 weights; float inputs */
    SCHEME_FP8,         /* E4M3 weights; E4M3 inputs, scaled per token at run time */
    SCHEME_COUNT,
};

/* As on the command line. */
extern const char *const scheme_names[SCHEME_COUNT];
