#include "src/calibrate/cache_peaks.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { ITEM_TOKENS = 64 };

/* RoPE turns its slowest pairs of channels hardly at all within a sample, but all the way round in
 * a long context. So a channel is given the length of its pair, which no position changes. */
static void add_keys(float *peaks, struct matrix head, const struct rope *rope)
{
    size_t turning = rope ? rope->width : 0;

    for (size_t i = 0; i < head.cols; i++) {
        size_t partner = i < turning ? rope_partner(rope, i) : i;
        float most = 0;

        for (size_t token = 0; token < head.rows && partner >= i; token++) {
            const float *key = row_of(head, token);
            float other = partner > i ? key[partner] : 0;
            most = MAX(most, key[i] * key[i] + other * other);
        }
        peaks[i] = partner < i ? peaks[partner] : sqrtf(most);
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

/* An item takes one head of one half, for some tokens. */
struct observation {
    struct cache_peaks *peaks;
    const struct pass *pass;
    struct matrix halves[CACHE_HALVES];
    size_t width; /* of a head */
    pthread_mutex_t lock;
};

static void add_head(void *context, size_t item)
{
    struct observation *job = context;
    size_t cols = job->halves[CACHE_KEYS].cols, heads = cols / job->width;
    size_t half = item % CACHE_HALVES, at = item / CACHE_HALVES % heads * job->width;
    struct matrix head = rows_from(cols_of(job->halves[half], at, job->width),
                                   item / CACHE_HALVES / heads * ITEM_TOKENS, ITEM_TOKENS);
    float *own = team_worker(&job->pass->team)->scratch,
          *all = job->peaks->values + half * cols + at;

    memset(own, 0, head.cols * sizeof *own);
    if (half == CACHE_KEYS)
        add_keys(own, head, job->pass->sublayer->rope);
    else
        add_values(own, head, rotation_of(job->peaks->rotations, SPACE_VALUES), own + head.cols);
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < head.cols; i++)
        all[i] = MAX(all[i], own[i]);
    pthread_mutex_unlock(&job->lock);
}

void cache_peaks_add(void *context, const struct pass *pass, struct matrix keys,
                     struct matrix values)
{
    struct observation job = {
        context,
        pass,
        { [CACHE_KEYS] = keys, [CACHE_VALUES] = values },
        pass->sublayer->block.kind->measure(pass->architecture).values.period,
        PTHREAD_MUTEX_INITIALIZER
    };
    size_t heads = keys.cols / job.width;

    if (!job.peaks->values)
        job.peaks->values = allocate(CACHE_HALVES * keys.cols, sizeof(float));
    parallel_for(pass->team.size, CACHE_HALVES * heads * divide_up(keys.rows, ITEM_TOKENS),
                 add_head, &job);
}

void cache_peaks_clear(struct cache_peaks *peaks)
{
    free(peaks->values);
    peaks->values = NULL;
}
