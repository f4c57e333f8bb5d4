/* Calibrated bytes do not depend on the threads. `scripts/test --races` runs these too. */
#include "tests/support/batch.h"
#include "tests/support/mixture.h"

SUITE(threads);

#define ROOMY "--max-memory", "16G"

static void expect_same_on_any_threads(const char *const *one, const char *const *few,
                                       const char *const *many)
{
    const char *wanted = clean_fingerprint(one);

    cr_assert_str_eq(clean_fingerprint(few), wanted);
    expect_no_text(expect_success(REQUANT(many))->err, " threads");
    expect_fingerprint("out", wanted);
    remove_tree("out");
}

#define ON_ANY_THREADS(...)                                           \
    expect_same_on_any_threads(SMOOTH(__VA_ARGS__, "--threads", "1"), \
                               SMOOTH(__VA_ARGS__, "--threads", "5"), \
                               SMOOTH(__VA_ARGS__, "--threads", "192", ROOMY))

/* Wide enough for several slices of the search, and several tiles and panels of a Hessian. */
Test(threads, a_dense_model)
{
    write_model(LLAMA(.layers = 2, .hidden = 64, .intermediate = 1120), "src");
    write_ids(4, 70);
    ON_ANY_THREADS("--scheme", "w8a8-static", "--precision", "fp32");
    ON_ANY_THREADS("--method", "best", "--precision", "bf16");
    ON_ANY_THREADS("--method", "best", "--scheme", "w4a16");
}

/* Five threads take the experts in two waves. */
Test(threads, a_mixture)
{
    write_model(MIXTURE(.experts = 40), "src");
    write_ids(16, 100);
    ON_ANY_THREADS("--method", "smooth");
    ON_ANY_THREADS("--method", "best");
}

/* The least cap leaves no room for GPTQ's packed factor. */
Test(threads, the_least_memory_gives_the_same_bytes)
{
    skip_if_sanitized();
    write_model(LLAMA(.layers = 1, .hidden = 64, .intermediate = 2080), "src");
    write_ids(4, 70);
    const char *wanted = clean_fingerprint(BEST());

    expect_success(
        REQUANT(BEST("--max-memory", text("%zuM", least_mib(BEST("--max-memory", "1M"))))));
    expect_fingerprint("out", wanted);
}
