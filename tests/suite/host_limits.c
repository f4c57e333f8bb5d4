/* Cores, memory and the page cache. The cgroups are files in the scratch folder. */
#include <sched.h>
#include <string.h>

#include "tests/support/batch.h"

#define IN_CGROUP .variable = "FAKE_ROOT=root"
#define V2 "0::/job/step\n"
#define V1 "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n1:name=systemd:/other\n0::/other\n"
#define CAP "--threads", "64", "--max-memory", "256M"

SUITE(host_limits);

struct limit {
    const char *groups;
    const char *files[3]; /* PATH=CONTENT, under sys/fs/cgroup */
    size_t outcome;       /* 0 if it is no limit */
};

static void impose(const struct limit *limit)
{
    name_case(limit->files[0]);
    remove_tree("root");
    write_text("root/proc/self/cgroup", limit->groups);
    EACH (file, limit->files) {
        const char *sign = *file ? strchr(*file, '=') : NULL;
        if (sign)
            write_text(text("root/sys/fs/cgroup/%.*s", (int)(sign - *file), *file),
                       text("%s\n", sign + 1));
    }
}

static size_t allowed_cores(void)
{
    cpu_set_t cores;

    require(sched_getaffinity(0, sizeof cores, &cores) == 0, "sched_getaffinity");
    return CPU_COUNT(&cores);
}

Test(host_limits, threads_follow_the_affinity_and_the_quota)
{
    static const struct limit limits[] = {
        { V2, { "job/step/cpu.max=100000 100000" }, 1 },
        { V2, { "job/step/cpu.max=5000 100000" }, 1 },
        { V2, { "job/step/cpu.max=75000 50000" }, 2 },
        { V2, { "job/step/cpu.max=max 100000" }, 0 },
        { V2, { "job/step/cpu.max=800000 100000", "job/cpu.max=100000 100000" }, 1 },
        { V2, { "job/other/cpu.max=100000 100000" }, 0 },
        { V2, { "job/step/cpu.max=nonsense" }, 0 },
        { "0::/\n", { "cpu.max=100000 100000" }, 1 },
        { V1,
          { "cpu,cpuacct/job/cpu.cfs_quota_us=50000", "cpu,cpuacct/job/cpu.cfs_period_us=50000" },
          1 },
        { V1,
          { "cpu,cpuacct/cpu.cfs_quota_us=100000", "cpu,cpuacct/cpu.cfs_period_us=100000" },
          1 },
        { V1,
          { "cpu,cpuacct/job/cpu.cfs_quota_us=-1", "cpu,cpuacct/job/cpu.cfs_period_us=50000" },
          0 },
        { "3:cpuacct,cpu:/job\n",
          { "cpu,cpuacct/job/cpu.cfs_quota_us=50000", "cpu,cpuacct/job/cpu.cfs_period_us=50000" },
          1 },
        { "nonsense\n", { "cpu.max=100000 100000" }, 0 },
    };
    const char *const *words = CONVERT("--json", "--dry-run", "--max-memory", "100G");
    size_t all = allowed_cores();

    write_model(LLAMA(0), "src");
    EACH (limit, limits) {
        impose(limit);
        size_t threads = count_at(json_result(REQUANT(words, IN_CGROUP)), "/threads");
        cr_assert_eq(threads, limit->outcome && limit->outcome < all ? limit->outcome : all,
                     "%s%zu threads", current_case(), threads);
    }
    cr_assert_eq(count_at(json_result(REQUANT(words, IN_CGROUP, .has_one_core = true)), "/threads"),
                 1);
    impose(&limits[0]);
    struct run *run = REQUANT(CONVERT("--json", "--threads", "3"), IN_CGROUP);
    cr_assert_eq(count_at(json_result(run), "/threads"), 3);
}

/* The refusal of a cap that is too low tells what it was. */
Test(host_limits, the_default_cap_is_half_of_the_groups_memory)
{
    static const struct limit limits[] = {
        { V2, { "job/step/memory.max=4194304" }, 2 },
        { V2, { "job/step/memory.max=max", "job/memory.max=6291456" }, 3 },
        { V2, { "job/step/memory.high=4194304", "job/step/memory.max=8388608" }, 2 },
        { V2, { "job/step/memory.max=max", "job/step/memory.high=max" }, 0 },
        { "0::/\n", { "memory.max=8388608" }, 4 },
        { V1, { "memory/job/step/memory.limit_in_bytes=4194304" }, 2 },
        { V1, { "memory/memory.limit_in_bytes=6291456" }, 3 },
        { V1, { "memory/job/memory.limit_in_bytes=9223372036854771712" }, 0 },
    };

    write_model(LLAMA(0), "src");
    EACH (limit, limits) {
        impose(limit);
        struct run *run = REQUANT(CONVERT("--dry-run"), IN_CGROUP);
        if (limit->outcome)
            EXPECT_REFUSAL(run, text("memory cap of %zu.00 MiB", limit->outcome));
        else
            expect_success(run);
    }
    impose(&limits[0]);
    expect_success(REQUANT(CONVERT("--max-memory", "1G"), IN_CGROUP));
}

/* Its 320 MiB of output are more windows than 64 threads would take at once. */
static void write_large_model(void)
{
    struct model *source = new_model(BLOCK_FP8_RULES);

    add_encoded(source, "layers.0.up_proj.weight", BLOCK_FP8, SHAPE(256, 1024));
    add_hole(source, "layers.1.up_proj.weight", E4M3, SHAPE(40960, 4096));
    add_hole(source, "layers.1.up_proj.weight_scale_inv", F32, SHAPE(320, 32));
    add_encoded(source, "layers.2.up_proj.weight", BLOCK_FP8, SHAPE(256, 1024));
    write_model(source, "src");
}

static const char *checksums_in(const char *folder)
{
    json_object *manifest = read_json(text("%s/" MANIFEST_NAME, folder));

    cr_assert(json_at(manifest, "/files/0/xxh3/80"));
    return string_at(manifest, "/files/0");
}

static void expect_under_the_cap(const char *const *words)
{
    struct run *run = expect_success(REQUANT(words, .measures_memory = true));

    cr_assert(run->peak_memory > 32 * MIB && run->peak_memory <= 256 * MIB, "%s: %zu bytes",
              run->command, run->peak_memory);
}

Test(host_limits, sixty_four_threads_stay_under_the_cap_with_the_same_bytes)
{
    skip_if_sanitized();
    write_large_model();
    const char *packed = clean_fingerprint(CONVERT("--compress", "--threads", "1"));

    expect_under_the_cap(CONVERT("--compress", CAP));
    expect_fingerprint("out", packed);
    expect_under_the_cap(LIST("verify", "out", CAP));
    expect_under_the_cap(LIST("convert", "out", "again", "--compress", CAP));
    cr_assert_str_eq(checksums_in("again"), checksums_in("out"));
    expect_under_the_cap(LIST("convert", "src", "plain", CAP));
    cr_assert_str_eq(checksums_in("plain"), checksums_in("out"));
    expect_under_the_cap(LIST("verify", "plain", CAP));
}

static size_t evictions(const char *const *words, const char *glob)
{
    write_text("evictions", "");
    expect_success(REQUANT(words, .variable = "FAKE_ROOT=root EVICTION_LOG=evictions"));
    return count_lines(read_file("evictions").data, glob);
}

Test(host_limits, a_source_leaves_the_page_cache_only_if_it_could_never_fit)
{
    static const struct limit limits[] = { { V2, { "job/memory.max=max" }, 0 },
                                           { V2, { "job/memory.max=16384" }, 1 } };
    static const char roomy[] = "--max-memory=1G";

    write_inputs(LLAMA(.hidden = 32));
    EACH (limit, limits) {
        const char *const *readers[] = { CONVERT(roomy), CALIBRATE(roomy), EVAL(roomy),
                                         LIST("verify", "src", roomy) };
        impose(limit);
        EACH (words, readers)
            cr_assert_eq(evictions(*words, "*/src/model.safetensors") > 0, limit->outcome, "%s%s",
                         current_case(), **words);
        remove_tree("out");
        remove_tree(STATS);
    }
}

Test(host_limits, what_is_written_leaves_the_page_cache)
{
    write_inputs(LLAMA(.hidden = 32));
    cr_assert_gt(evictions(SMOOTH("--method", "best", "--compress"), "*/00001-*"), 0);
    cr_assert_gt(count_lines(read_file("evictions").data, "*/best.work"), 0);
    cr_assert_gt(count_lines(read_file("evictions").data, "*.resume.partial"), 0);
}
