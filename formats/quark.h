/* AMD Quark's quantization_config. Only its FP8 is read. */
#pragma once

#include "formats/dialect.h"

int quark_read(struct dialect *dialect, struct error *err);
