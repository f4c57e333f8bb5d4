/* Checks of quant/ that need no library, so that they can be cross-built and run under qemu. */
#pragma once

#include <stdbool.h>

#include "quant/kernels.h"
#include "tests/support/numbers.h"

/* One member of struct kernels. */
struct kernel {
    const char *name;
    void (*call)(const struct kernels *kernels, void *out, const void *in, size_t n, float scale);
    enum dtype in, out;

    /* The result before it is rounded to `out`. A reduction folds the input with it instead,
     * from 0: it gets the result so far as its second argument. */
    float (*meaning)(float value, float scale);
    bool is_scaled, needs_finite, is_reduction;
};

extern const struct kernel all_kernels[];
extern const size_t kernel_count;

struct array {
    enum dtype dtype;
    size_t count;
    uint8_t *bytes; /* release with free() */
};

/* Every code of a narrow input. For F32: every value and tie of the output, their neighbours,
 * the extremes and random bits. Shuffled, so that each kind of value meets each lane. */
struct array inputs_for(const struct kernel *kernel, float scale);

/* `size` bytes that lie `gap` bytes from a page that cannot be touched: before it, or with
 * `at_start` after it. There are four such places, from 0. */
uint8_t *fenced(int place, size_t size, size_t gap, bool at_start);

/* Prints the first few failures, and counts them all. */
void report_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Plain C, and then each feature with all those below it. */
bool next_level(unsigned *cpu);

/* The members of struct kernels that fit no row of the table have a check each. */
enum { PACKED_KERNELS = 6 };
void check_packed_kernels(void);

void check_scales(void);
void check_products(void);
