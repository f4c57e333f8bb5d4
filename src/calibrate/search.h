/* Turns a place's tally into its divisors and its summary. */
#pragma once

#include "src/calibrate/statistics.h"
#include "src/calibrate/tally.h"
#include "src/model/bases.h"
#include "src/model/team.h"

/* How many values of scratch a search takes. */
size_t search_scratch(size_t width, unsigned threads);

struct search_result {
    struct place_summary summary;
    struct matrix divisors; /* a view, into the scratch, of a row for each goal */
    bool is_searched;       /* else it saw too few tokens, or is dead, and is only to be rounded */
};

/* With `bases`, the search is for --method best, and the tally is in the place's new basis. */
int search_place(struct tally *tally, const struct bases *bases, const struct team *team,
                 float *scratch, struct search_result *result, struct error *err);
