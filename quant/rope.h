/* Rotary position embeddings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN };

struct rope {
    size_t width;        /* the channels of a head that turn; even */
    bool is_interleaved; /* channel 2i pairs with 2i + 1, not i with i + width / 2 */
    enum rope_scaling scaling;
    double theta;
    double factor, original_length;
    double slow_turns, fast_turns; /* over the original length: where scaling is full, and none */
    bool rounds_ramp;              /* YaRN's ramp starts and ends at whole channels */
    double amplitude;              /* multiplies cosines and sines */
};

/* Fills `width` values for each position: the cosines of its pairs, then the sines. */
void rope_fill_table(const struct rope *rope, float *table, size_t positions);

/* Turns the first `width` channels of x by a position's row of the table. */
void rope_apply(const struct rope *rope, float *x, const float *turn);
