/* Rotary position embeddings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG };

enum { MAX_LONGROPE_PAIRS = 256 };

struct rope {
    size_t width;        /* the channels of a head that rotate; even */
    bool is_interleaved; /* channel 2i pairs with 2i + 1, not i with i + width / 2 */
    enum rope_scaling scaling;
    double theta;
    double factor, original_length;
    double slow_turns, fast_turns; /* over the original length: where scaling is full, and none */
    bool rounds_ramp;              /* YaRN's ramp starts and ends at whole channels */
    double amplitude;              /* multiplies cosines and sines */

    /* LongRoPE slows each pair by its own factor. A sequence that is longer than the original
     * length takes the long ones, for all of its positions. */
    float short_factors[MAX_LONGROPE_PAIRS], long_factors[MAX_LONGROPE_PAIRS];

    size_t still_pairs; /* the slowest ones, which do not rotate at all */
};

/* The channel that one of the first `width` rotates with. */
static inline size_t rope_partner(const struct rope *rope, size_t channel)
{
    return rope->is_interleaved ? channel ^ 1 : (channel + rope->width / 2) % rope->width;
}

/* A table serves sequences of up to `longest` tokens. */
size_t rope_table_values(const struct rope *rope, size_t longest);
void rope_fill_table(const struct rope *rope, float *table, size_t longest);

/* The rows of the table for a sequence of this length. Each position has `width` values: the
 * cosines of its pairs, then the sines. */
const float *rope_angles(const struct rope *rope, const float *table, size_t length);

/* Rotates the first `width` channels of x by a position's row of the table. */
void rope_apply(const struct rope *rope, float *x, const float *angles);
void rope_undo(const struct rope *rope, float *x, const float *angles); /* the other way */
