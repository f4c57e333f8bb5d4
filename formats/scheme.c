#include "formats/scheme.h"

const char *const scheme_names[SCHEME_COUNT] = {
    [SCHEME_FLOAT] = "float", [SCHEME_W8A8] = "w8a8", [SCHEME_W8A8_STATIC] = "w8a8-static",
    [SCHEME_W8A16] = "w8a16", [SCHEME_FP8] = "fp8",
};
