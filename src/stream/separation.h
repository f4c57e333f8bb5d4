/* Keeps the output away from the source, whatever links lead to either. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/side_files.h"

/* Refuses a path, existing or not, that lies in the source's folder. */
int check_outside_source(const char *path, const struct checkpoint *source, struct error *err);

/* Refuses a folder, existing or not, that lies in the source, or holds any of its files or any
 * link or folder on the way to one. */
int check_no_overlap(const char *folder, const struct checkpoint *source,
                     const struct side_files *side, struct error *err);

/* For an input that replacing the output must not take with it. `path` may be NULL. */
int check_outside_output(const char *path, const char *folder, struct error *err);
