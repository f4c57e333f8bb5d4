/* The records in tests/golden. record.py made them, and describes them. */
#pragma once

#include "tests/support/calibration.h"

json_object *read_record(const char *name);

/* The record's config, and the weights that record.py drew. The tokens follow from its seed. */
struct model *model_of_record(json_object *record);
