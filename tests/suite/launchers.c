/* Where --part takes K and N from. */
#include "tests/support/batch.h"

#define ARRAY(id, first, last, step, count)                                                   \
    "SLURM_ARRAY_TASK_ID=" #id " SLURM_ARRAY_TASK_MIN=" #first " SLURM_ARRAY_TASK_MAX=" #last \
    " SLURM_ARRAY_TASK_STEP=" #step " SLURM_ARRAY_TASK_COUNT=" #count " "
#define SRUN(rank, size) \
    "SLURM_PROCID=" #rank " SLURM_STEP_NUM_TASKS=" #size " SLURM_NTASKS=" #size " "
#define SBATCH(tasks) "SLURM_PROCID=0 SLURM_NTASKS=" #tasks " "
#define OPEN_MPI(rank, size) "OMPI_COMM_WORLD_RANK=" #rank " OMPI_COMM_WORLD_SIZE=" #size " "
#define MPICH(rank, size) "PMI_RANK=" #rank " PMI_SIZE=" #size " "
#define KUBERNETES(index) "JOB_COMPLETION_INDEX=" #index " "

SUITE(launchers);

struct example {
    const char *value, *environment, *outcome;
};

static struct run *dry_run(const struct example *example)
{
    name_case(example->environment);
    return REQUANT(CONVERT("--dry-run", "--json", "--part", example->value),
                   .variable = example->environment);
}

Test(launchers, each_gives_its_part)
{
    static const struct example examples[] = {
        { "auto", ARRAY(0, 0, 7, 1, 8), "1/8" },
        { "auto", ARRAY(8, 1, 8, 1, 8), "8/8" },
        { "auto", ARRAY(14, 10, 16, 2, 4), "3/4" },
        { "auto", ARRAY(5, 5, 5, 1, 1), "1/1" },
        { "auto", ARRAY(2, 1, 3, 1, 3) SBATCH(4), "2/3" },
        { "auto", ARRAY(2, 1, 3, 1, 3) SRUN(0, 1), "2/3" },
        { "auto", ARRAY(2, 1, 3, 1, 3) SRUN(1, 2), "4/6" },
        { "auto", SRUN(2, 4), "3/4" },
        { "auto/4", SRUN(2, 4), "3/4" },
        { "auto", OPEN_MPI(1, 3), "2/3" },
        { "auto", OPEN_MPI(5, 6) SRUN(1, 2), "6/6" },
        { "auto", MPICH(4, 5), "5/5" },
        { "auto", MPICH(1, 4) SBATCH(8), "2/4" },
        { "auto/16", KUBERNETES(0), "1/16" },
        { "auto/16", KUBERNETES(15), "16/16" },
        { "auto/6", KUBERNETES(2) OPEN_MPI(1, 2), "6/6" },
        { "auto", "SLURM_ARRAY_TASK_ID= " MPICH(0, 2), "1/2" },
        { "2/9", SRUN(0, 4), "2/9" },
    };

    write_model(LLAMA(.layers = 1), "src");
    EACH (example, examples) {
        json_object *result = json_result(dry_run(example));
        const char *found = text("%zu/%zu", count_at(result, "/part"), count_at(result, "/parts"));
        cr_assert_str_eq(found, example->outcome, "%s%s", current_case(), found);
    }
    name_case("without --part");
    json_object *result = json_result(REQUANT(CONVERT("--json"), .variable = SRUN(1, 4)));
    cr_assert(!json_at(result, "/part") && exists("out/config.json"));
}

Test(launchers, bad_values_are_refused)
{
    static const struct example examples[] = {
        { "auto", "", "no Slurm array" },
        { "auto/4", "", "no Slurm array" },
        { "auto", "OMPI_COMM_WORLD_RANK=1", "no Slurm array" },
        { "auto", KUBERNETES(3), "auto/N" },
        { "auto/3", KUBERNETES(3), "part 4 of 3" },
        { "auto/3", KUBERNETES(x), "JOB_COMPLETION_INDEX" },
        { "auto/3", SRUN(1, 4), "started 4" },
        { "auto/8", ARRAY(5, 5, 5, 1, 1), "started 1" },
        { "auto", ARRAY(3, 1, 7, 1, 3), "not evenly spaced" },
        { "auto", ARRAY(0, 1, 4, 1, 4), "--part auto" },
        { "auto", ARRAY(1, 1, 4, 0, 4), "SLURM_ARRAY_TASK_STEP" },
        { "auto", OPEN_MPI(4, 4), "part 5 of 4" },
        { "auto", OPEN_MPI(-1, 4), "OMPI_COMM_WORLD_RANK" },
        { "auto", MPICH(0, 0), "PMI_SIZE" },
        { "auto", MPICH(0, 2000000000), "at most" },
        { "0/4", "", "--part" },
        { "5/4", "", "--part" },
        { "1/0", "", "--part" },
        { "-1/4", "", "--part" },
        { "1/2/3", "", "--part" },
        { "1/", "", "--part" },
        { "/2", "", "--part" },
        { "3", "", "K/N" },
        { "1/99999999999", "", "--part" },
    };

    write_model(LLAMA(.layers = 1), "src");
    EACH (example, examples)
        EXPECT_REFUSAL(dry_run(example), example->outcome);
}
