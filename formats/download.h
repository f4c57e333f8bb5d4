/* Recognises what a failed download leaves in place of a file. */
#pragma once

#include <stddef.h>

#include "base/error.h"

enum { DOWNLOAD_PROBE_BYTES = 64 };

/* Both take the first `size` bytes of the file. */
bool is_lfs_pointer(const char *start, size_t size);
int check_download(const char *path, const char *start, size_t size, struct error *err);
