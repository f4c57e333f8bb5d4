/* Preloaded into requant to make the system misbehave.
 *
 *   FAULT=CALL:N:ACTION   acts at the Nth such call, or with N = 0 at every one
 *       CALL     pread, mmap (of a file), lock, direct (asking for O_DIRECT) or direct-write;
 *                pwrite, fsync, rename, fallocate, ftruncate, unlink or close (of a written
 *                file), or "change" for any of these seven
 *       ACTION   an errno name, short (half of the bytes), kill, tear (half of a write, then
 *                kill), or stop (until SIGCONT)
 *   FAULT_FILE=GLOB       counts only the changes to files of that name; a rename has the new one
 *   FAULT_LOG=PATH        is created once the fault has struck
 *   CHANGE_LOG=PATH       gets a line for each change: the call, the name and, for a rename, the
 *                         old name
 *   EVICTION_LOG=PATH     gets the path of each file that is dropped from the page cache
 *   NO_LOCKS=1            no lock is supported
 *   FAKE_ROOT=FOLDER      holds the proc/self/cgroup and sys/fs/cgroup that are read
 *   FAKE_FREE_BYTES=N     the free space of every file system
 *   FAKE_CLOCK=1          time passes by a second whenever it is read
 *   MAPPING_LOG=PATH      gets a line with the offset and size of each mapping of a file
 *   READ_LOG=PATH         the same for each pread
 *   PEAK_MEMORY_LOG=PATH  gets the peak RSS in KiB. The figure from wait4() would be no use: it
 *                         starts at that of the test. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

enum outcome { PROCEED, FAIL, SHORTEN, TEAR };

static enum outcome act(const char *action)
{
    static const struct {
        const char *name;
        int code;
    } errors[] = { { "EIO", EIO },       { "ENOSPC", ENOSPC }, { "EINVAL", EINVAL },
                   { "ENODEV", ENODEV }, { "EINTR", EINTR },   { "ENOSYS", ENOSYS } };
    const char *log = getenv("FAULT_LOG");

    if (log)
        mknod(log, S_IFREG | 0666, 0);
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (strcmp(action, errors[i].name) == 0) {
            errno = errors[i].code;
            return FAIL;
        }
    if (strcmp(action, "short") == 0)
        return SHORTEN;
    if (strcmp(action, "tear") == 0)
        return TEAR;
    raise(strcmp(action, "stop") == 0 ? SIGSTOP : strcmp(action, "kill") == 0 ? SIGKILL : SIGABRT);
    return PROCEED;
}

static enum outcome meet(const char *call)
{
    static atomic_long calls;
    const char *fault = getenv("FAULT");
    size_t length = strlen(call);
    char *rest;

    if (!fault || strncmp(fault, call, length) != 0 || fault[length] != ':')
        return PROCEED;
    long wanted = strtol(fault + length + 1, &rest, 10);
    return ++calls == wanted || wanted == 0 ? act(rest + 1) : PROCEED;
}

__attribute__((format(printf, 2, 3))) static void log_line(const char *variable, const char *format,
                                                           ...)
{
    const char *path = getenv(variable);
    va_list args;

    if (!path)
        return;
    int log = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    va_start(args, format);
    if (vdprintf(log, format, args) < 0)
        abort();
    va_end(args);
    REAL(close)(log);
}

struct path {
    char text[PATH_MAX];
};

static struct path path_of(int fd)
{
    struct path path = { "" };
    char link[64];

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path.text, sizeof path.text - 1) < 0 ? (struct path){ "?" } : path;
}

static enum outcome meet_change(const char *call, const char *path, const char *old_path)
{
    const char *glob = getenv("FAULT_FILE");

    log_line("CHANGE_LOG", "%s %s %s\n", call, basename(path), basename(old_path));
    if (glob && fnmatch(glob, basename(path), FNM_EXTMATCH) != 0)
        return PROCEED;
    enum outcome outcome = meet(call);
    outcome = outcome == PROCEED ? meet("change") : outcome;
    if (outcome == TEAR && strcmp(call, "pwrite") != 0)
        raise(SIGKILL);
    return outcome;
}

static bool change_fails(const char *call, int fd)
{
    return meet_change(call, path_of(fd).text, "") == FAIL;
}

static int flags_of(int fd)
{
    return REAL(fcntl64)(fd, F_GETFL);
}

ssize_t pread64(int fd, void *bytes, size_t size, off64_t offset)
{
    enum outcome outcome = meet("pread");

    if (outcome == FAIL)
        return -1;
    log_line("READ_LOG", "%lld %zu\n", (long long)offset, size);
    return REAL(pread64)(fd, bytes, outcome == SHORTEN ? (size + 1) / 2 : size, offset);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t offset)
{
    enum outcome outcome = meet_change("pwrite", path_of(fd).text, "");

    if (outcome == FAIL || ((flags_of(fd) & O_DIRECT) && meet("direct-write") == FAIL))
        return -1;
    ssize_t put = REAL(pwrite64)(fd, bytes, outcome == PROCEED ? size : (size + 1) / 2, offset);
    if (outcome == TEAR)
        raise(SIGKILL);
    return put;
}

/* No test can tell a real sync from none, and on a busy disk they would take minutes. */
int fsync(int fd)
{
    return change_fails("fsync", fd) || flags_of(fd) < 0 ? -1 : 0;
}

int rename(const char *from, const char *to)
{
    return meet_change("rename", to, from) == FAIL ? -1 : REAL(rename)(from, to);
}

int fallocate64(int fd, int mode, off64_t offset, off64_t size)
{
    return change_fails("fallocate", fd) ? -1 : REAL(fallocate64)(fd, mode, offset, size);
}

int ftruncate64(int fd, off64_t size)
{
    return change_fails("ftruncate", fd) ? -1 : REAL(ftruncate64)(fd, size);
}

int unlink(const char *path)
{
    return meet_change("unlink", path, "") == FAIL ? -1 : REAL(unlink)(path);
}

/* As on NFS, the descriptor is gone even when the call fails. */
int close(int fd)
{
    bool is_written = (flags_of(fd) & O_ACCMODE) == O_WRONLY;
    struct path path = path_of(fd);
    int status = REAL(close)(fd);

    return is_written && meet_change("close", path.text, "") == FAIL ? -1 : status;
}

int posix_fadvise64(int fd, off64_t offset, off64_t size, int advice)
{
    if (advice == POSIX_FADV_DONTNEED)
        log_line("EVICTION_LOG", "%s\n", path_of(fd).text);
    return REAL(posix_fadvise64)(fd, offset, size, advice);
}

void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset)
{
    if (fd >= 0 && meet("mmap") == FAIL)
        return MAP_FAILED;
    if (fd >= 0)
        log_line("MAPPING_LOG", "%lld %zu\n", (long long)offset, size);
    return REAL(mmap64)(address, size, protection, flags, fd, offset);
}

int fcntl64(int fd, int command, ...)
{
    va_list args;

    va_start(args, command);
    unsigned long argument = va_arg(args, unsigned long);
    va_end(args);
    if (command == F_SETFL && (argument & O_DIRECT) && meet("direct") == FAIL)
        return -1;
    bool is_lock = command == F_SETLK || command == F_SETLKW;
    if (is_lock && getenv("NO_LOCKS")) {
        errno = ENOLCK;
        return -1;
    }
    return is_lock && meet("lock") == FAIL ? -1 : REAL(fcntl64)(fd, command, argument);
}

FILE *fopen64(const char *path, const char *mode)
{
    const char *root = getenv("FAKE_ROOT");
    struct path fake;

    if (!root || fnmatch("/@(proc/self|sys/fs)/cgroup*", path, FNM_EXTMATCH) != 0)
        return REAL(fopen64)(path, mode);
    snprintf(fake.text, sizeof fake.text, "%s%s", root, path);
    return REAL(fopen64)(fake.text, mode);
}

int statvfs64(const char *path, struct statvfs64 *system)
{
    const char *free_bytes = getenv("FAKE_FREE_BYTES");
    int status = REAL(statvfs64)(path, system);

    if (status == 0 && free_bytes)
        system->f_bavail = strtoull(free_bytes, NULL, 10) / system->f_frsize;
    return status;
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    static atomic_long seconds;

    if (!getenv("FAKE_CLOCK"))
        return REAL(clock_gettime)(clock, now);
    *now = (struct timespec){ .tv_sec = ++seconds };
    return 0;
}

__attribute__((destructor)) static void log_peak_memory(void)
{
    const char *path = getenv("PEAK_MEMORY_LOG");
    char line[256];

    if (!path)
        return;
    FILE *status = fopen("/proc/self/status", "r"), *log = fopen(path, "w");
    if (!status || !log)
        abort();
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", strlen("VmHWM:")) == 0)
            fputs(line + strlen("VmHWM:"), log);
    fclose(status);
    fclose(log);
}

/* It runs no destructors. */
void _exit(int status) // NOLINT(bugprone-reserved-identifier)
{
    log_peak_memory();
    _Exit(status);
}
