/* Turns a place's tally into its divisors and its summary. */
#pragma once

#include "src/calibrate/statistics.h"
#include "src/calibrate/tally.h"
#include "src/model/team.h"

/* How many values of scratch a search takes. */
size_t search_scratch(size_t width, unsigned threads);

/* `divisors` gets a view, into `scratch`, of a row for each goal. */
int search_place(struct tally *tally, const struct team *team, float *scratch,
                 struct place_summary *summary, struct matrix *divisors, struct error *err);
