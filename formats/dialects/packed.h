/* Steps of pairing for codes that have a `struct packing`. */
#pragma once

#include "formats/dialects/pairing.h"

/* Makes the tensor a matrix [rows, cols] of such codes, with the name "<stem>.weight". */
int make_packed(struct pairing *pairing, struct tensor *tensor, const struct packing *packing,
                const char *stem, uint64_t rows, uint64_t cols);

/* Gives each row a scale for every `width` columns. */
void set_groups(struct tensor *tensor, uint64_t width);

/* Takes a part that the tensor cannot do without; NULL after refusing its absence. */
const struct stored_tensor *need_part(struct pairing *pairing, const struct tensor *tensor,
                                      const char *stem, const char *suffix);

/* Refuses a part of the tensor that has another shape. */
int check_part_shape(const struct pairing *pairing, const struct tensor *tensor,
                     const struct stored_tensor *part, struct shape wanted);

/* For a tensor that has its grid. Checks every entry of `index`, and keeps it unless it says what
 * the grid does. */
int take_group_index(struct pairing *pairing, struct tensor *tensor,
                     const struct stored_tensor *index);

/* Whether each of its bytes is 0; or -1. */
int is_all_zeros(const struct stored_tensor *stored, struct error *err);
