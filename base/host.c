#include "base/host.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"

/* A container or a batch scheduler sets its limits in either version of cgroups. */
#define MOUNT "/sys/fs/cgroup"

typedef double limit_reader(const char *folder, struct arena *arena);

/* A file's first or second word, if that is a positive number: "max" and -1 mean no limit. */
static double read_limit(const char *folder, const char *name, int word, struct arena *arena)
{
    FILE *file = fopen(arena_printf(arena, "%s/%s", folder, name), "re");
    char line[64] = "";

    if (!file)
        return INFINITY;
    double value =
        fgets(line, sizeof line, file) ? strtod(line + (word ? strcspn(line, " ") : 0), NULL) : 0;
    fclose(file);
    return value > 0 ? value : INFINITY;
}

static double memory_in(const char *folder, struct arena *arena)
{
    return fmin(read_limit(folder, "memory.limit_in_bytes", 0, arena),
                fmin(read_limit(folder, "memory.max", 0, arena),
                     read_limit(folder, "memory.high", 0, arena)));
}

/* Without the files a quotient is NaN, which fmin() passes over. */
static double cores_in(const char *folder, struct arena *arena)
{
    return fmin(read_limit(folder, "cpu.cfs_quota_us", 0, arena) /
                    read_limit(folder, "cpu.cfs_period_us", 0, arena),
                read_limit(folder, "cpu.max", 0, arena) / read_limit(folder, "cpu.max", 1, arena));
}

/* In a container the mount's root is the group itself, and the folders below it do not exist. */
static double least_above(const char *controllers, const char *group, limit_reader *read,
                          struct arena *arena)
{
    char *path = arena_printf(arena, "%s", group);
    double least = INFINITY;

    for (char *end = path + strcspn(path, "\n"); end; end = strrchr(path, '/')) {
        *end = '\0';
        least = fmin(least, read(arena_printf(arena, MOUNT "/%s%s", controllers, path), arena));
    }
    return least;
}

/* Over this process's group and those above it; infinite if there is none. Each line is
 * "number:controllers:path", with no controllers in version 2. */
static double least_limit(limit_reader *read)
{
    FILE *groups = fopen("/proc/self/cgroup", "re");
    struct arena arena = { 0 };
    double least = INFINITY;
    char line[4096];

    if (!groups)
        return least;
    while (fgets(line, sizeof line, groups)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest)
            least = fmin(least, least_above(controllers, rest, read, &arena));
        /* CentOS 7's kernel lists these two in another order than their folder's name. */
        if (rest && text_is(controllers, "cpuacct,cpu"))
            least = fmin(least, least_above("cpu,cpuacct", rest, read, &arena));
    }
    fclose(groups);
    arena_free(&arena);
    return least;
}

uint64_t host_memory(void)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (uint64_t)fmin(installed, least_limit(memory_in));
}

unsigned host_cores(void)
{
    return (unsigned)fmin(omp_get_num_procs(), ceil(least_limit(cores_in)));
}

uint64_t host_peak_memory(void)
{
    /* Not getrusage(), whose peak starts at that of the process that launched us. */
    static const char key[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    uint64_t peak = 0;
    char line[256];

    if (!status)
        return 0;
    while (fgets(line, sizeof line, status))
        if (starts_with(line, key))
            peak = strtoull(line + sizeof key - 1, NULL, 10) * KIB;
    fclose(status);
    return peak;
}

uint64_t host_resident_memory(void)
{
    char line[128] = ""; /* "size resident ...", in pages */
    int saved = errno, fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    bool is_read = fd >= 0 && read(fd, line, sizeof line - 1) > 0;
    uint64_t pages = is_read ? strtoull(line + strcspn(line, " "), NULL, 10) : 0;

    if (fd >= 0)
        close(fd);
    errno = saved;
    return pages * sysconf(_SC_PAGESIZE);
}

static bool can_map(uint64_t bytes, int protection)
{
    void *place = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return place != MAP_FAILED && munmap(place, bytes) == 0;
}

const char *host_limit_against(uint64_t bytes)
{
    struct rlimit data = { 0 };

    if (can_map(bytes, PROT_READ | PROT_WRITE))
        return NULL;
    if (!can_map(bytes, PROT_NONE))
        return "ulimit -v";
    getrlimit(RLIMIT_DATA, &data);
    return data.rlim_cur == RLIM_INFINITY ? "vm.overcommit_ratio" : "ulimit -d";
}

const char *host_temporary_folder(void)
{
    const char *folder = getenv("TMPDIR");

    return folder && *folder ? folder : "/var/tmp";
}

double host_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
