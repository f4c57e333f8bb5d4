/* Recognises the tables and archives that text comes in, and that we do not read. */
#pragma once

#include "formats/span.h"

/* Refuses such a file, with the way to convert it. `start` is its first bytes. */
int check_not_foreign(const char *path, struct span start, struct error *err);
