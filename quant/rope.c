#include "quant/rope.h"

#include <math.h>

static double ramp(double x, double low, double high)
{
    return fmin(fmax((x - low) / (high - low), 0), 1);
}

/* The pair that makes so many turns over the original length. */
static double pair_with_turns(const struct rope *rope, double turns)
{
    return (double)rope->width * log(rope->original_length / (2 * M_PI * turns)) /
           (2 * log(rope->theta));
}

/* From 0, for a pair that keeps its frequency, to 1 for one slowed by the whole factor. */
static double slowed_share(const struct rope *rope, size_t pair, double frequency)
{
    if (rope->scaling == ROPE_LLAMA3)
        return 1 - ramp(rope->original_length * frequency / (2 * M_PI), rope->slow_turns,
                        rope->fast_turns);
    if (rope->scaling != ROPE_YARN)
        return rope->scaling == ROPE_LINEAR;

    double low = pair_with_turns(rope, rope->fast_turns),
           high = pair_with_turns(rope, rope->slow_turns);
    low = fmax(rope->rounds_ramp ? floor(low) : low, 0);
    high = fmin(rope->rounds_ramp ? ceil(high) : high, (double)rope->width - 1);
    return ramp((double)pair, low, high == low ? high + 0.001 : high);
}

/* `factors` is NULL except for LongRoPE. */
static void fill_rows(const struct rope *rope, const float *factors, float *table, size_t positions)
{
    size_t pairs = rope->width / 2;

    for (size_t i = 0; i < pairs; i++) {
        double frequency = pow(rope->theta, -(double)i / (double)pairs);
        double slowed = slowed_share(rope, i, frequency);
        frequency *= factors ? 1.0 / factors[i] : 1 - slowed + slowed / rope->factor;
        if (i + rope->still_pairs >= pairs)
            frequency = 0;
        for (size_t position = 0; position < positions; position++) {
            float *angles = table + position * rope->width;
            angles[i] = (float)(rope->amplitude * cos(frequency * (double)position));
            angles[pairs + i] = (float)(rope->amplitude * sin(frequency * (double)position));
        }
    }
}

/* The table has the rows for long sequences, if there are any, after those for short ones. */
static size_t first_row_for(const struct rope *rope, size_t length)
{
    bool is_long = rope->scaling == ROPE_LONG && (double)length > rope->original_length;
    return is_long ? (size_t)rope->original_length : 0;
}

size_t rope_table_values(const struct rope *rope, size_t longest)
{
    return (first_row_for(rope, longest) + longest) * rope->width;
}

void rope_fill_table(const struct rope *rope, float *table, size_t longest)
{
    size_t first_long = first_row_for(rope, longest);

    fill_rows(rope, rope->scaling == ROPE_LONG ? rope->short_factors : NULL, table,
              first_long ? first_long : longest);
    if (first_long)
        fill_rows(rope, rope->long_factors, table + first_long * rope->width, longest);
}

const float *rope_angles(const struct rope *rope, const float *table, size_t length)
{
    return table + first_row_for(rope, length) * rope->width;
}

static inline void turn(const struct rope *rope, float *x, const float *angles, float direction)
{
    size_t pairs = rope->width / 2, step = rope->is_interleaved ? 2 : 1;
    float *partners = x + (rope->is_interleaved ? 1 : pairs);

#pragma omp simd
    for (size_t i = 0; i < pairs; i++) {
        float a = x[i * step], b = partners[i * step], sine = direction * angles[pairs + i];
        x[i * step] = a * angles[i] - b * sine;
        partners[i * step] = b * angles[i] + a * sine;
    }
}

void rope_apply(const struct rope *rope, float *x, const float *angles)
{
    turn(rope, x, angles, 1);
}

void rope_undo(const struct rope *rope, float *x, const float *angles)
{
    turn(rope, x, angles, -1);
}
