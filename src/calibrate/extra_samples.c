#include "src/calibrate/extra_samples.h"

#include <math.h>
#include <xxhash.h>

enum { EXTRA_SINKS = 128, OPENER_REPEATS = 16, RANDOM_SAMPLE_LENGTH = 64 };

void samples_add_sink_tokens(struct sample_set *samples)
{
    size_t tokens = samples->ids.count;

    /* Most requests begin with an opener, so each counts many times. */
    for (size_t i = 0; i < samples->opener_count * OPENER_REPEATS; i++)
        samples_add(samples, &samples->openers[i / OPENER_REPEATS], 1);
    for (uint64_t i = samples->opener_count * OPENER_REPEATS; i < EXTRA_SINKS; i++) {
        uint32_t id = samples->ids.items[XXH3_64bits(&i, sizeof i) % tokens];
        samples_add(samples, &id, 1);
    }
}

void samples_add_random_tokens(struct sample_set *samples, uint64_t vocabulary)
{
    size_t tokens = samples->ids.count;
    uint32_t ids[RANDOM_SAMPLE_LENGTH];

    for (uint64_t n = 0; n < tokens / 4 / RANDOM_SAMPLE_LENGTH * RANDOM_SAMPLE_LENGTH; n++) {
        uint64_t random = XXH3_64bits(&n, sizeof n), at = n % RANDOM_SAMPLE_LENGTH;
        double share = (double)(random >> 11) * 0x1p-53;
        /* Tokenizers number the commoner tokens first. The first is a usual one. */
        ids[at] = at ? (uint32_t)((double)vocabulary * share * sqrt(share))
                     : samples->ids.items[random % tokens];
        if (at + 1 == RANDOM_SAMPLE_LENGTH)
            samples_add(samples, ids, RANDOM_SAMPLE_LENGTH);
    }
}
