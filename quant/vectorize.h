/* For plain loops that the compiler vectorises. Unlike the kernels, these may sum in an order that
 * depends on the instruction set, so their bits repeat only on one kind of CPU. */
#pragma once

/* NEON is the aarch64 baseline; x86-64 needs more copies, chosen when the program loads.
 * Other files cannot link to the clones that clang 14 makes. */
#if defined(__x86_64__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

/* Nearest integer, ties to even, for magnitudes under 2^22: the sum has no fraction bits. */
static inline float round_to_even(float value)
{
    return (value + 0x1.8p23f) - 0x1.8p23f;
}

static inline float larger(float a, float b)
{
    return a > b ? a : b;
}

static inline float smaller(float a, float b)
{
    return a < b ? a : b;
}
