/* Works out how a tensor's scales cover it. */
#pragma once

#include "formats/dialects/dialect.h"

/* Sets tensor->grid from the shape of tensor->scale, or refuses that shape. */
int scale_grid_fit(struct tensor *tensor, const struct dialect *dialect, struct error *err);
