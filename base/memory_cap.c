#include "base/memory_cap.h"

#include <pthread.h>

#include "base/host.h"
#include "base/memory.h"

/* For what comes unannounced between two measurements: code, stacks and small allocations. */
#define MARGIN MIB

/* The code that even the smallest job has yet to touch when it starts. */
#define LEAST_ROOM (2 * MIB)

/* A measurement is three system calls. So after one, a thread may take a share of the room that is
 * left without another; the share is small enough for many threads to do so at once. */
enum { SHARES = 256, LEAST_ALLOWANCE = 32 * 1024 };

enum { SMALLEST_PAGE = 4096 };

static uint64_t cap = UINT64_MAX, needed;
static void (*stop)(void);
static pthread_mutex_t measuring = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local uint64_t allowance;

bool memory_cap_can_hold(uint64_t bytes)
{
    return IS_ADDRESS_SANITIZED || host_resident_memory() + MARGIN + LEAST_ROOM <= bytes;
}

void memory_cap_set(uint64_t bytes, void (*on_overrun)(void))
{
    /* The sanitizer's own memory is no part of any budget. */
    cap = IS_ADDRESS_SANITIZED ? UINT64_MAX : bytes;
    stop = on_overrun;
    allowance = 0;
}

static void measure(size_t coming)
{
    pthread_mutex_lock(&measuring);
    uint64_t total = host_resident_memory() + MIN(coming, UINT64_MAX / 2) + MARGIN;

    needed = MAX(needed, total);
    if (total > cap && stop) {
        allowance = UINT64_MAX; /* the handler may allocate; other threads wait at the lock */
        stop();
    }
    allowance = MAX((cap - MIN(total, cap)) / SHARES, (uint64_t)LEAST_ALLOWANCE);
    pthread_mutex_unlock(&measuring);
}

void memory_cap_admit(size_t bytes)
{
    if (bytes <= allowance)
        allowance -= bytes;
    else if (cap != UINT64_MAX)
        measure(bytes);
}

void *memory_cap_settle(void *block, size_t bytes)
{
    volatile char *pages = block;

    if (block && bytes > cap / SHARES)
        for (size_t at = 0; at < bytes; at += SMALLEST_PAGE)
            pages[at] = pages[at];
    return block;
}

uint64_t memory_cap_needed(void)
{
    return needed;
}
