#include "base/lock.h"

#include <errno.h>
#include <fcntl.h>

static enum lock_outcome set_lock(int fd, int command, short type, uint64_t first, uint64_t count)
{
    struct flock range = {
        .l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)first, .l_len = (off_t)count
    };

    while (fcntl(fd, command, &range))
        if (errno != EINTR)
            return errno == EAGAIN || errno == EACCES || errno == EDEADLK ? LOCK_BUSY
                                                                          : LOCK_UNSUPPORTED;
    return LOCK_TAKEN;
}

enum lock_outcome lock_try(int fd, uint64_t first, uint64_t count)
{
    return set_lock(fd, F_SETLK, F_WRLCK, first, count);
}

enum lock_outcome lock_await(int fd, uint64_t first, uint64_t count)
{
    return set_lock(fd, F_SETLKW, F_WRLCK, first, count);
}

void lock_release(int fd, uint64_t first, uint64_t count)
{
    set_lock(fd, F_SETLK, F_UNLCK, first, count);
}
