/* MXFP4 and NVFP4, which several dialects store alike. */
#pragma once

#include "formats/dialects/pairing.h"

/* For a tensor that has its name and its scale, and whose bytes hold two E2M1 codes each. */
int pair_fp4(struct pairing *pairing, struct tensor *tensor);
