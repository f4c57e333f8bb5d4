/* Checks the numbers that go with quantized weights: scales, input grids and integer biases. */
#pragma once

#include "src/model/linears.h"
#include "src/model/team.h"
#include "src/target/findings.h"

/* A worker's scratch must hold this many values. */
enum { VALUES_SCRATCH = 1 << 20 };

/* If the tensors could not be paired with their scales, it goes by the scales' names. */
void check_values(const struct checkpoint *checkpoint, const struct team *team,
                  struct findings *findings);
