/* Models by name. An open model is a folder of empty files, each of which reads as the hub's file
 * of that name does; see staging.h. */
#pragma once

#include "formats/hub/staging.h"

struct hub_request {
    const char *name;
    const char *parent; /* of the folder that the run gets for itself */
    const char *run;    /* tells it from other runs */
    bool reads_weights;
    struct reporter *reporter;
};

/* Lists the model at one commit. A run that reads weights and stops may leave its folder, and the
 * next such run goes on with that commit and those downloads. */
int hub_open(const struct hub_request *request, struct error *err);

/* Closes every model, even after a failure. If the job failed, its downloads stay, and its error
 * gets each model's name in place of its folder. */
void hub_close_all(struct error *err);

/* The folder of the open model of that name; any other path as it is. */
const char *hub_local_path(const char *path);
