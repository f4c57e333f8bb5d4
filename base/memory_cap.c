#include "base/memory_cap.h"

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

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
    return HAS_SANITIZER || host_resident_memory() + MARGIN + LEAST_ROOM <= bytes;
}

void memory_cap_set(uint64_t bytes, void (*on_overrun)(void))
{
    /* The sanitizer's own memory is no part of any budget. */
    cap = HAS_SANITIZER ? UINT64_MAX : bytes;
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

uint64_t memory_cap_needed(void)
{
    return needed;
}

/* glibc lets a program define these functions, and then it and every library call them. The set is
 * whole, so that no block goes to another allocator. */
#if !HAS_SANITIZER

/* Each block has a header, and a least size. */
enum { OVERHEAD = 32 };

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);
// NOLINTEND(bugprone-reserved-identifier)

/* Makes a new block resident if it is a sizeable share of the cap. Pages that were first touched
 * later would come without warning. */
static void *settle(void *block, size_t bytes)
{
    volatile char *pages = block;

    if (block && bytes > cap / SHARES)
        for (size_t at = 0; at < bytes; at += SMALLEST_PAGE)
            pages[at] = pages[at];
    return block;
}

void *malloc(size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    return settle(__libc_malloc(size), size);
}

void *calloc(size_t count, size_t size)
{
    memory_cap_admit(count * size + OVERHEAD);
    return settle(__libc_calloc(count, size), count * size);
}

/* The whole size counts, since the block may be copied. */
void *realloc(void *block, size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    return settle(__libc_realloc(block, size), size);
}

/* A block that is aligned for huge pages must stay untouched until its owner has asked for them. */
void *memalign(size_t alignment, size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    void *block = __libc_memalign(alignment, size);
    return alignment < 2 * MIB ? settle(block, size) : block;
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return memalign(alignment, size);
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
    *block = memalign(alignment, size);
    return *block ? 0 : errno;
}

void free(void *block)
{
    __libc_free(block);
}

#endif
