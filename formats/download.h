/* Recognises what a failed download leaves in place of a file. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Ends a message about a fault that may come from the transfer, or from whoever wrote the file. */
#define DAMAGE_REMEDY \
    "; fetch the file again if its checksum is not the original's, or else report it to its maker"

enum { DOWNLOAD_PROBE_BYTES = 64 };

/* Both take the first `size` bytes of the file. */
bool is_lfs_pointer(const char *start, size_t size);
int check_download(const char *path, const char *start, size_t size, struct error *err);
