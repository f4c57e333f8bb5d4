/* Takes the output folder for a run, under locks that keep other runs out of its share. */
#pragma once

#include "src/stream/destination.h"

/* Creates the folder, locks the run's share of it, removes the stale files and records the
 * identity. It is then ours. */
int destination_claim(struct destination *destination, struct error *err);

/* Waits until no other part is claiming or publishing, and keeps them out until the close. */
void destination_await_turn(struct destination *destination);

/* Removes the files by which a loader takes the folder for a model. */
int destination_unpublish(struct destination *destination, struct error *err);

/* Records that this run cannot finish as it is, so that another may take the folder unforced. */
void destination_abandon(struct destination *destination);
