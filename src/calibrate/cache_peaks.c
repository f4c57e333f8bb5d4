#include "src/calibrate/cache_peaks.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

/* RoPE turns its slowest pairs of channels hardly at all within a sample, but all the way round in
 * a long context. So a channel is given the length of its pair, which no position changes. */
static void add_keys(float *peaks, struct matrix head, const struct rope *rope)
{
    size_t turning = rope ? rope->width : 0;

    for (size_t token = 0; token < head.rows; token++) {
        const float *key = row_of(head, token);
        for (size_t i = 0; i < head.cols; i++) {
            float partner = i < turning ? key[rope_partner(rope, i)] : 0;
            peaks[i] = MAX(peaks[i], sqrtf(key[i] * key[i] + partner * partner));
        }
    }
}

/* `scratch` is twice as wide as the head. */
static void add_values(float *peaks, struct matrix head, const struct rotation *rotation,
                       float *scratch)
{
    for (size_t token = 0; token < head.rows; token++) {
        memcpy(scratch, row_of(head, token), head.cols * sizeof *scratch);
        if (rotation)
            rotate_runs(rotation, scratch, head.cols, scratch + head.cols);
        for (size_t i = 0; i < head.cols; i++)
            peaks[i] = MAX(peaks[i], fabsf(scratch[i]));
    }
}

void cache_peaks_add(void *context, const struct pass *pass, struct matrix keys,
                     struct matrix values)
{
    struct cache_peaks *peaks = context;
    const struct sublayer *sublayer = pass->sublayer;
    size_t width = sublayer->block.kind->measure(pass->architecture).values.period;

    if (!peaks->values)
        peaks->values = allocate(CACHE_HALVES * keys.cols, sizeof(float));
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(pass->team.size)
    for (size_t half = 0; half < CACHE_HALVES; half++)
        for (size_t at = 0; at < keys.cols; at += width) {
            float *own = peaks->values + half * keys.cols + at;
            if (half == CACHE_KEYS)
                add_keys(own, cols_of(keys, at, width), sublayer->rope);
            else
                add_values(own, cols_of(values, at, width),
                           rotation_of(peaks->rotations, SPACE_VALUES),
                           pass->team.workers[omp_get_thread_num()].scratch);
        }
}

void cache_peaks_clear(struct cache_peaks *peaks)
{
    free(peaks->values);
    peaks->values = NULL;
}
