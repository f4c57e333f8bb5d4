/* Limits, signals, and the ways to die that no error can be returned from. */
#pragma once

#include <stdbool.h>

void prepare_process(bool speaks_json);
