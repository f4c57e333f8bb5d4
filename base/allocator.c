/* glibc's allocator, behind the memory cap. glibc lets a program define these functions, and then
 * it and every library call them. The set is whole, so that no block goes to another allocator. */
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/memory_cap.h"

#if !IS_ADDRESS_SANITIZED

/* Each block has a header, and a least size. */
enum { OVERHEAD = 32 };

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);
// NOLINTEND(bugprone-reserved-identifier)

void *malloc(size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    return memory_cap_settle(__libc_malloc(size), size);
}

void *calloc(size_t count, size_t size)
{
    memory_cap_admit(count * size + OVERHEAD);
    return memory_cap_settle(__libc_calloc(count, size), count * size);
}

/* The whole size counts, since the block may be copied. */
void *realloc(void *block, size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    return memory_cap_settle(__libc_realloc(block, size), size);
}

/* A block that is aligned for huge pages must stay untouched until its owner has asked for them. */
void *memalign(size_t alignment, size_t size)
{
    memory_cap_admit(size + OVERHEAD);
    void *block = __libc_memalign(alignment, size);
    return alignment < 2 * MIB ? memory_cap_settle(block, size) : block;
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
