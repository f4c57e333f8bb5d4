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

#include "base/cgroup.h"
#include "base/memory.h"
#include "base/text.h"

uint64_t host_memory(void)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (uint64_t)fmin(installed, cgroup_memory_bytes());
}

unsigned host_cores(void)
{
    return (unsigned)fmin(omp_get_num_procs(), ceil(cgroup_cores()));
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

double host_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
