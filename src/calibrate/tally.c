#include "src/calibrate/tally.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "quant/channels.h"

/* The rows of `values`. */
enum { ROW_LOW, ROW_HIGH, ROW_FOURTH_POWERS, ROW_LEADERS, ROW_OTHERS = ROW_LEADERS + KEPT_LEADERS };

static struct matrix rows(const struct tally *tally)
{
    return matrix_of(tally->values, ROW_LEADERS + KEPT_TOKENS, tally->place->width);
}

size_t tally_values(size_t width)
{
    return (ROW_LEADERS + KEPT_TOKENS) * width;
}

struct tally tally_start(const struct place *place)
{
    struct tally tally = { place, allocate_floats(tally_values(place->width)), 0, 0, true };

    memset(tally.values, 0, ROW_LEADERS * place->width * sizeof(float));
    return tally;
}

/* Reservoir sampling: the n-th token takes a random one of n slots, if that is a kept one. */
static size_t slot_for(size_t *seen, size_t kept)
{
    uint64_t n = (*seen)++;
    return n < kept ? n : XXH3_64bits(&n, sizeof n) % (n + 1);
}

void tally_add(struct tally *tally, struct matrix x, const float *weights, const uint32_t *tokens,
               const bool *is_leader, unsigned threads)
{
    struct matrix all = rows(tally);
    struct channel_figures figures = { row_of(all, ROW_LOW), row_of(all, ROW_HIGH),
                                       row_of(all, ROW_FOURTH_POWERS) };
    float *scratch = allocate_floats(x.rows);
    size_t sources[KEPT_TOKENS] = { 0 }; /* for each slot: 1 + the row of x that ends up there */

    tally->is_finite &= channels_add(figures, x, weights, scratch, threads);
    free(scratch);
    for (size_t row = 0; row < x.rows; row++) {
        bool leads = is_leader[tokens[row]];
        size_t kept = leads ? KEPT_LEADERS : KEPT_OTHERS;
        size_t slot = slot_for(leads ? &tally->leaders : &tally->others, kept);
        if (slot < kept)
            sources[(leads ? 0 : KEPT_LEADERS) + slot] = 1 + row;
    }
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (size_t slot = 0; slot < KEPT_TOKENS; slot++)
        if (sources[slot])
            memcpy(row_of(all, ROW_LEADERS + slot), row_of(x, sources[slot] - 1),
                   x.cols * sizeof(float));
}

void tally_conclude(struct tally *tally, struct smoothing_problem *problem)
{
    struct matrix all = rows(tally);
    size_t leaders = MIN(tally->leaders, (size_t)KEPT_LEADERS),
           others = MIN(tally->others, (size_t)KEPT_OTHERS);
    float *typical = row_of(all, ROW_FOURTH_POWERS);

    memmove(row_of(all, ROW_OTHERS - leaders), row_of(all, ROW_LEADERS),
            leaders * all.cols * sizeof(float));
    for (size_t j = 0; j < all.cols; j++)
        typical[j] = sqrtf(sqrtf(typical[j]));
    problem->inputs = rows_of(all, ROW_OTHERS - leaders, leaders + others);
    problem->leader_count = leaders;
    problem->low = row_of(all, ROW_LOW);
    problem->high = row_of(all, ROW_HIGH);
    problem->typical = typical;
}

void tally_end(struct tally *tally)
{
    free(tally->values);
    *tally = (struct tally){ 0 };
}
