#include "src/cli/part.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "src/cli/values.h"

/* One of `count` like tasks; `index` counts from 0, and a `count` of 0 is unknown. */
struct rank {
    unsigned index, count;
};

/* Innermost first: mpirun inside a Slurm job passes on Slurm's variables too. */
static const struct launcher {
    const char *index, *count;
    bool is_of_whole_job; /* an array's tasks have it, whether or not they were started by srun */
} launchers[] = {
    { "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", false },
    { "PMI_RANK", "PMI_SIZE", false },
    { "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", false },
    { "SLURM_PROCID", "SLURM_NTASKS", true },
};

static bool is_set(const char *name)
{
    const char *value = getenv(name);
    return value && *value;
}

/* Leaves `value` alone if the variable is not set. */
static int read_variable(const char *name, unsigned least, unsigned *value, struct error *err)
{
    const char *text = getenv(name);
    return text && *text ? parse_count(name, text, least, INT32_MAX, value, err) : 0;
}

static int read_array(struct rank *rank, struct error *err)
{
    unsigned id = 0, first = 0, step = 1, last = 0;

    if (read_variable("SLURM_ARRAY_TASK_ID", 0, &id, err) ||
        read_variable("SLURM_ARRAY_TASK_MIN", 0, &first, err) ||
        read_variable("SLURM_ARRAY_TASK_MAX", 0, &last, err) ||
        read_variable("SLURM_ARRAY_TASK_STEP", 1, &step, err) ||
        read_variable("SLURM_ARRAY_TASK_COUNT", 1, &rank->count, err))
        return -1;
    if (is_set("SLURM_ARRAY_TASK_MAX") && rank->count &&
        last - first != (uint64_t)(rank->count - 1) * step)
        return refuse(err, "--part auto: the Slurm array's indices are not evenly spaced; submit a "
                           "range such as --array=1-8, or give --part K/N");
    rank->index = (id - first) / step;
    return 0;
}

/* A job array or an Indexed Job, each of whose tasks may start several ranks. */
static int read_environment(struct rank *task, struct rank *rank, struct error *err)
{
    bool is_array = is_set("SLURM_ARRAY_TASK_ID"), is_indexed = is_set("JOB_COMPLETION_INDEX");

    *task = (struct rank){ 0, is_array || is_indexed ? 0 : 1 };
    *rank = (struct rank){ 0, 1 };
    if (is_array ? read_array(task, err)
                 : read_variable("JOB_COMPLETION_INDEX", 0, &task->index, err))
        return -1;
    for (const struct launcher *at = launchers; at < launchers + COUNT_OF(launchers); at++)
        if (is_set(at->index) && is_set(at->count) && !(at->is_of_whole_job && is_array)) {
            if (read_variable(at->index, 0, &rank->index, err))
                return -1;
            return read_variable(at->count, 1, &rank->count, err);
        }
    if (!is_array && !is_indexed)
        return refuse(err, "--part auto: no Slurm array, srun, mpirun or Kubernetes Indexed Job "
                           "started this; give --part K/N");
    return 0;
}

/* part->count is what the user gave, or 0. */
static int find_part(struct part *part, struct error *err)
{
    struct rank task, rank;

    if (read_environment(&task, &rank, err))
        return -1;
    uint64_t count = (uint64_t)task.count * rank.count,
             index = (uint64_t)task.index * rank.count + rank.index;
    if (!count && !part->count)
        return refuse(err, "--part auto: the scheduler does not say how many parts there are; give "
                           "--part auto/N, with N as in the Job's completions");
    if (count && part->count && count != part->count)
        return refuse(err,
                      "--part auto/%u: the scheduler started %" PRIu64
                      " parts; leave N out, or give --part K/N",
                      part->count, count);
    count = count ? count : part->count;
    if (index >= count || count > MAX_PARTS)
        return refuse(err,
                      "--part auto: this would be part %" PRIu64 " of %" PRIu64
                      "; check N, which is at most %d",
                      index + 1, count, MAX_PARTS);
    *part = (struct part){ index + 1, count };
    return 0;
}

int parse_part(const char *flag, const char *text, struct part *part, struct error *err)
{
    const char *slash = strchr(text, '/');
    char number[32];

    *part = (struct part){ 0 };
    snprintf(number, sizeof number, "%.*s", (int)strcspn(text, "/"), text);
    if (!slash && !text_is(number, "auto"))
        return refuse(err, "%s: '%s' is not K/N, auto or auto/N; the first of eight parts is 1/8",
                      flag, text);
    if (slash && parse_count(flag, slash + 1, 1, MAX_PARTS, &part->count, err))
        return -1;
    return text_is(number, "auto") ? find_part(part, err)
                                   : parse_count(flag, number, 1, part->count, &part->number, err);
}
