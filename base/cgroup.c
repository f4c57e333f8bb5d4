#include "base/cgroup.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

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

/* Each line is "number:controllers:path", with no controllers in version 2. */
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

double cgroup_memory_bytes(void)
{
    return least_limit(memory_in);
}

double cgroup_cores(void)
{
    return least_limit(cores_in);
}
