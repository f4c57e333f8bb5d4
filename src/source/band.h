/* Puts a band of rows of AWQ's or GPTQ's transposed codes in row order. */
#pragma once

#include "src/source/codec.h"

/* One row of a band. */
struct band_row {
    const float *scales, *zero_points; /* of all its groups */
    const uint8_t *codes;              /* from column job->band->tile.col on, as in ORDER_ROWS */
};

/* Makes job->band hold that row of the job's tile, and what is likely to be read after it. */
int band_find_row(const struct decoding *job, uint64_t row, struct band_row *out);

/* A band's first row and column are multiples of BAND_SIDE, so that it has whole words. That many
 * stored rows are taken at a time. */
enum { BAND_SIDE = 8, BAND_MOST_ROWS = 1024 };

/* BAND_SIDE stored rows, whose words have one column of eight rows, give a word to each of `rows`
 * rows. `order` has the row of each nibble. The words are overwritten. */
void band_place_nibbles(uint8_t *out, size_t pitch, uint32_t (*words)[BAND_MOST_ROWS], size_t rows,
                        const uint8_t order[BAND_SIDE]);

/* A zero point, from the word that has those of several rows. */
static inline float unpack_zero_point(const struct packing *packing, uint32_t word, unsigned place)
{
    unsigned bits = packing->bits;

    if (packing->order == ORDER_AWQ)
        place = place / 2 + place % 2 * 4;
    /* A zero point of 0, less one, is stored as all ones; so the sum wraps. */
    uint32_t field = ((word >> place * bits) + packing->zero_point_shortfall) & ((1u << bits) - 1);
    return (float)((int)field - (1 << (bits - 1)));
}
