#include "base/mapping.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/memory_cap.h"

/* A multiple of every page size in use; aarch64 servers often have 64 KiB pages. */
#define ALIGNMENT (64 * KIB)

struct guard {
    sigjmp_buf escape;
    const struct mapping *mappings;
    size_t count;
    const struct input_file *volatile faulty_file;
    volatile uint64_t faulty_offset;
};

static _Thread_local struct guard *volatile current_guard;

void mapping_release(struct mapping *mapping)
{
    if (mapping->capacity)
        free(mapping->bytes);
    else if (mapping->bytes)
        munmap(mapping->bytes, mapping->size);
    mapping->file = NULL;
    mapping->bytes = NULL;
    mapping->size = mapping->capacity = 0;
}

/* Keeps the buffer of an earlier copy if that is large enough. */
static int copy_from(struct mapping *mapping, const struct input_file *file, uint64_t offset,
                     size_t size, struct error *err)
{
    if (size > mapping->capacity) {
        mapping_release(mapping);
        mapping->bytes = must(malloc(size));
        mapping->capacity = size;
    }
    mapping->file = NULL;
    if (input_read(file, offset, mapping->bytes, size, err))
        return -1;
    mapping->file = file;
    mapping->offset = offset;
    mapping->size = size;
    return 0;
}

static int move_to(struct mapping *mapping, const struct input_file *file, uint64_t offset,
                   uint64_t end, struct error *err)
{
    uint64_t first = offset - offset % ALIGNMENT;

    if (mapping->prefers_copy || file->fd < 0)
        return copy_from(mapping, file, offset, end - offset, err);
    mapping_release(mapping);
    memory_cap_admit(end - first);
    void *bytes =
        mmap(NULL, end - first, PROT_READ, MAP_SHARED | MAP_POPULATE, file->fd, (off_t)first);

    if (bytes == MAP_FAILED)
        return copy_from(mapping, file, first, end - first, err);
    mapping->file = file;
    mapping->offset = first;
    mapping->size = end - first;
    mapping->bytes = bytes;
    return 0;
}

const uint8_t *mapping_view(struct mapping *mapping, const struct input_file *file, uint64_t offset,
                            size_t size, uint64_t end, struct error *err)
{
    if (mapping->file != file || offset < mapping->offset ||
        offset + size > mapping->offset + mapping->size) {
        uint64_t last = MAX(offset + size, MIN(offset + mapping->span, end));
        if (move_to(mapping, file, offset, last, err))
            return NULL;
    }
    return mapping->bytes + (offset - mapping->offset);
}

static void on_bus_error(int number, siginfo_t *info, void *unused)
{
    struct guard *guard = current_guard;

    (void)unused;
    for (size_t i = 0; guard && i < guard->count; i++) {
        const struct mapping *mapping = &guard->mappings[i];
        uintptr_t at = (uintptr_t)info->si_addr - (uintptr_t)mapping->bytes;
        if (at < mapping->size) {
            guard->faulty_file = mapping->file;
            guard->faulty_offset = mapping->offset + at;
            siglongjmp(guard->escape, 1);
        }
    }
    signal(number, SIG_DFL);
    raise(number);
}

static void install_handler(void)
{
    /* With SA_NODEFER there is no signal mask to restore, which saves a system call per guard. */
    struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER };
    sigaction(SIGBUS, &action, NULL);
}

int mapping_guard(const struct mapping *mappings, size_t count, int (*touch)(void *), void *context,
                  struct error *err)
{
    static pthread_once_t installed = PTHREAD_ONCE_INIT;
    struct guard guard;

    pthread_once(&installed, install_handler);
    guard.mappings = mappings;
    guard.count = count;
    if (sigsetjmp(guard.escape, 0)) {
        current_guard = NULL;
        errno = EIO;
        return input_fault(guard.faulty_file, guard.faulty_offset, err);
    }
    current_guard = &guard;
    int status = touch(context);
    current_guard = NULL;
    return status;
}
