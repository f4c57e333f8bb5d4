/* Finds the SmoothQuant divisors of a linear input: keeps a little of its activations as the
 * samples pass, and then searches with that and some rows of the weights. */
#pragma once

#include "src/calibrate/rotations.h"
#include "src/calibrate/statistics.h"
#include "src/calibrate/token_weights.h"

/* Figures for each channel, and a few whole tokens. Starts zeroed. */
struct input_stats {
    float *values;        /* input_stats_values() of them; owned */
    size_t sinks, others; /* seen: tokens that began a sequence, and the rest */
    struct token_weigher weigher;
    bool has_nan; /* or infinity */
};

size_t input_stats_values(size_t width);

/* x is [tokens, width]. `weights` are as for channels_add(); `is_sink` is indexed by token. */
void input_stats_add(struct input_stats *stats, const struct pass *pass, struct matrix x,
                     const float *weights, const bool *is_sink);
void input_stats_free(struct input_stats *stats);

struct search_result {
    struct input_summary summary;
    struct matrix divisors; /* [GOAL_COUNT, width], in the pass's pool */
    bool is_searched;       /* else it saw too few tokens, or is dead, and is only to be rounded */
};

/* The most threads that search for one routed expert. */
enum { SEARCH_HELPERS = 4 };

/* What a search takes of the pool; what one more thread adds to that; and about how many
 * multiplications it does. */
size_t search_pool_values(size_t width, unsigned threads);
size_t search_values_per_thread(void);
double search_products(const struct linear_input *input);

/* Uses up the statistics. With `rotations`, the search is for --method best, and they are of the
 * rotated input. */
int search_divisors(const struct linear_input *input, struct input_stats *stats,
                    const struct rotations *rotations, const struct pass *pass,
                    struct search_result *result, struct error *err);
