/* libFuzzer's side. FUZZ_TARGET names the target. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/fuzz/targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    const struct fuzz_target *target = fuzz_target_named(getenv("FUZZ_TARGET"));

    if (!target)
        abort();
    fuzz_target_run(target, bytes, size);
    return 0;
}

static const char *const odd_values[] = {
    "0",     "1",           "2",           "3",          "-1",         "64",
    "4096",  "65536",       "524288",      "2147483648", "4294967295", "9223372036854775806",
    "0.5",   "1e-320",      "1e308",       "NaN",        "null",       "true",
    "false", "[]",          "[null]",      "[[0]]",      "{}",         "\"\"",
    "\".\"", "\"\\u0000\"", "\"\\ud800\"",
};

struct range {
    size_t begin, end;
};

/* The run of bytes around a random one that has none of `stops`. */
static struct range pick(const uint8_t *bytes, size_t size, const char *stops, unsigned *seed)
{
    size_t begin = rand_r(seed) % size, end = begin;

    while (begin && !strchr(stops, bytes[begin - 1]))
        begin--;
    while (end < size && !strchr(stops, bytes[end]))
        end++;
    return (struct range){ begin, end };
}

static size_t replace(uint8_t *bytes, size_t size, size_t room, struct range old, const void *new,
                      size_t length)
{
    uint8_t copy[256];

    if (length > sizeof copy || size - (old.end - old.begin) + length > room)
        return LLVMFuzzerMutate(bytes, size, room);
    memcpy(copy, new, length);
    memmove(bytes + old.begin + length, bytes + old.end, size - old.end);
    memcpy(bytes + old.begin, copy, length);
    return size - (old.end - old.begin) + length;
}

/* Changes to single bytes seldom leave JSON well formed, so half are to whole values, words or
 * lines. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed)
{
    static const char *const units[] = { "\n ,:[]{}", "\n ,.\"", "\n" };
    size_t kind = rand_r(&seed) % 10;

    if (!size || kind >= 5)
        return LLVMFuzzerMutate(bytes, size, room);
    const char *stops = units[kind % COUNT_OF(units)];
    struct range old = pick(bytes, size, stops, &seed), other = pick(bytes, size, stops, &seed);
    if (kind < COUNT_OF(units))
        return replace(bytes, size, room, old, bytes + other.begin, other.end - other.begin);
    const char *value = odd_values[rand_r(&seed) % COUNT_OF(odd_values)];
    return replace(bytes, size, room, old, value, strlen(value));
}
