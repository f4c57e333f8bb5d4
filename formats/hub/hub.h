/* Models by name. An open model is a folder of empty files, each of which reads as the hub's file
 * of that name does; see staging.h. */
#pragma once

#include "formats/hub/staging.h"

/* Lists the model at one commit, in a folder of its own under `parent`. A run that is killed leaves
 * that folder, and the next one with the same `run` goes on with its commit and its downloads.
 * Close the models even after a failure. */
int hub_open(const char *name, const char *parent, const char *run, struct reporter *reporter,
             struct error *err);

/* Closes every model. With `keeps_downloads`, what was downloaded stays for the next run. */
void hub_close_all(bool keeps_downloads);

/* The folder of the open model of that name; any other path as it is. */
const char *hub_local_path(const char *path);
