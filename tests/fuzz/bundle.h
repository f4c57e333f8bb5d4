/* A fuzzing input is a few files in one. Each starts with a line "==> NAME", and NAME is one of
 * those that bundle.c lists. Two suffixes stand for ".safetensors", so that inputs can be text:
 *
 *   .header   a line of JSON, then the data; only the length is added
 *   .tensors  lines of "NAME DTYPE 4,8 FILL", where FILL is repeated to make the data; and perhaps
 *             first a line of metadata. The header is then sound, however the lines are mutated
 */
#pragma once

#include <stddef.h>

/* Into the current folder. bundle_remove() takes all of it away again. */
void bundle_unpack(const char *bytes, size_t size);
void bundle_remove(void);
