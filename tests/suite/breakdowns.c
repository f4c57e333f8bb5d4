/* Every kind of job, broken off at any change to a file. KILL_POINTS=N sets how many kills. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/batch.h"

SUITE(breakdowns);

enum { CONVERSION, PACKED, FIRST_PART, LAST_PART, SMOOTHED, BEST, STATISTICS, JOB_COUNT };

static const struct job {
    const char *const *words, *const *before, *const *after; /* the last two: other parts */
} jobs[JOB_COUNT] = {
    [CONVERSION] = { CONVERT() },
    [PACKED] = { QUANTIZE("--compress") },
    [FIRST_PART] = { CONVERT("--part", "1/2"), .after = CONVERT("--part", "2/2") },
    [LAST_PART] = { QUANTIZE("--part", "2/2", "--compress"),
                    .before = QUANTIZE("--part", "1/2", "--compress") },
    [SMOOTHED] = { SMOOTH("--scheme", "w8a8-static") },
    [BEST] = { SMOOTH("--method", "best") },
    [STATISTICS] = { CALIBRATE() },
};

/* What an unbroken run does. */
struct course {
    const struct job *job;
    const char *changes; /* as faults.c logs them */
    const char *fingerprint;
    struct bytes statistics;
};

static void write_source(size_t layers)
{
    write_inputs(LLAMA(.layers = layers, .hidden = 32, .intermediate = 32, .is_sharded = true));
    write_text("src/docs/a.md", "text");
}

static struct run *run_job(const struct job *job, size_t threads, struct launch launch)
{
    const char *words[32] = { 0 }, **next = words;

    for (const char *const *word = job->words; *word; word++)
        *next++ = *word;
    *next++ = "--threads";
    *next = text("%zu", threads);
    launch.words = words;
    return finish_run(start_run(launch));
}

static void start_afresh(const struct job *job)
{
    for (const char *const *path = LIST("out", "changes", STATS, STATS ".resume"); *path; path++)
        remove_tree(*path);
    if (job->before)
        expect_success(REQUANT(job->before));
}

static struct course course_of(const struct job *job)
{
    struct course course = { .job = job };

    start_afresh(job);
    expect_success(run_job(job, 1, (struct launch){ .variable = "CHANGE_LOG=changes" }));
    if (job->after)
        expect_success(REQUANT(job->after));
    course.changes = read_file("changes").data;
    if (job == &jobs[STATISTICS])
        course.statistics = read_file(STATS);
    else
        course.fingerprint = fingerprint("out");
    return course;
}

static void expect_nothing_false(const struct course *course)
{
    if (course->fingerprint)
        expect_only_whole_files(course->fingerprint);
    else if (exists(STATS))
        cr_assert(same_bytes(read_file(STATS), course->statistics), "%s", current_case());
}

/* A part clears away only its own shards' temporary files: any other may be in use. */
static void expect_finished_by_parts(const char *wanted)
{
    size_t shards = count_lines(wanted, "model-*");

    expect_fingerprint("out", wanted);
    for (const char **name = list_files("out/.requant"); *name; name++)
        cr_assert(!matches(text("0000[1-%zu]-*", shards), *name), "%s%s was left behind",
                  current_case(), *name);
}

static void expect_result(const struct course *course)
{
    if (course->job->after)
        expect_success(REQUANT(course->job->after));
    if (course->job->before || course->job->after)
        expect_finished_by_parts(course->fingerprint);
    else if (course->fingerprint)
        expect_finished(course->fingerprint);
    else
        cr_assert(same_bytes(read_file(STATS), course->statistics) && !exists(STATS ".partial"));
}

static void expect_recovery(const struct course *course)
{
    expect_nothing_false(course);
    expect_success(run_job(course->job, 2, (struct launch){ 0 }));
    expect_result(course);
}

/* First a call, then one of its instances: calibration's many writes would crowd out the rest. */
static struct launch random_kill(const struct course *course, uint64_t *seed)
{
    static const char *const calls[] = { "pwrite", "pwrite", "fsync", "rename", "unlink" };
    const char *call = calls[random_below(seed, COUNT_OF(calls))];
    size_t n = 1 + random_below(seed, count_lines(course->changes, text("%s *", call)));

    return (struct launch){ .fault = text("%s:%zu:%s", call, n,
                                          random_below(seed, 2) ? "kill" : "tear") };
}

Test(breakdowns, kills_at_seeded_points)
{
    const char *wanted = getenv("KILL_POINTS");
    size_t points = wanted ? strtoul(wanted, NULL, 10) : 3 * JOB_COUNT;
    struct course courses[JOB_COUNT];

    write_source(3);
    for (size_t i = 0; i < JOB_COUNT; i++)
        courses[i] = course_of(&jobs[i]);
    for (uint64_t point = 0; point < points; point++) {
        const struct course *course = &courses[point % JOB_COUNT];
        uint64_t seed = point;
        size_t threads = 1 + random_below(&seed, 3);

        name_case(text("point %zu", (size_t)point));
        start_afresh(course->job);
        expect_exit(run_job(course->job, threads, random_kill(course, &seed)), KILLED, NULL);
        expect_nothing_false(course);
        if (random_below(&seed, 3) == 0) { /* the second try dies too, if it gets that far */
            struct run *again = run_job(course->job, threads, random_kill(course, &seed));
            expect_exit(again, again->was_struck ? KILLED : 0, NULL);
        }
        expect_recovery(course);
    }
}

static void expect_error_is_survived(const struct course *course, const char *call,
                                     const char *file, size_t n, bool is_full)
{
    struct launch launch = { .fault = text("%s:%zu:%s", call, n, is_full ? "ENOSPC" : "EIO"),
                             .file = file };

    name_case(text("%s at %s", launch.fault, file));
    start_afresh(course->job);
    EXPECT_FAILURE(run_job(course->job, 1, launch),
                   "error: ", is_full ? "No space left on device" : "Input/output error");
    expect_recovery(course);
}

/* The disk is full at the first such call, and fails at the last. */
static void break_each(const struct job *job, const char *const *kinds)
{
    write_source(2);
    struct course course = course_of(job);

    for (; *kinds; kinds++) {
        const char *file = strchr(*kinds, ' ') + 1;
        const char *call = text("%.*s", (int)(file - 1 - *kinds), *kinds);
        size_t count = count_lines(course.changes, text("%s *", *kinds));
        cr_assert_gt(count, 0, "no %s in:\n%s", *kinds, course.changes);
        expect_error_is_survived(&course, call, file, 1, true);
        expect_error_is_survived(&course, call, file, count, false);
    }
}

/* Part 2 has shards 2 and 3. Under its temporary name, shard 2 has a frame, a seek table and a
 * receipt written in turn. */
Test(breakdowns, errors_in_a_packed_shard_and_its_receipt)
{
    static const char *const calls[] = { "pwrite", "fsync", "close" };

    write_source(2);
    struct course course = course_of(&jobs[LAST_PART]);
    cr_assert_eq(count_lines(course.changes, "pwrite 00002-*"), 3);
    EACH (call, calls)
        for (size_t n = 1; n <= count_lines(course.changes, text("%s 00002-*", *call)); n++) {
            expect_error_is_survived(&course, *call, "00002-*", n, true);
            expect_error_is_survived(&course, *call, "00002-*", n, false);
        }
}

Test(breakdowns, errors_while_a_part_claims_and_publishes)
{
    break_each(&jobs[LAST_PART],
               LIST("pwrite shares.json-*", "fsync shares.json-*", "rename shares.json",
                    "rename *.zst", "rename *.receipt", "pwrite 0000[4-6]-*", "rename a.md",
                    "pwrite manifest-*", "fsync manifest-*", "rename " MANIFEST_NAME,
                    "rename config.json", "fsync out", "fsync .requant"));
}

Test(breakdowns, errors_in_the_statistics_and_the_bookmark)
{
    break_each(&jobs[STATISTICS], LIST("ftruncate " STATS ".partial", "pwrite " STATS ".partial",
                                       "fsync " STATS ".partial", "rename " STATS,
                                       "pwrite *.resume.partial", "fsync *.resume.partial",
                                       "close *.resume.partial", "rename *.resume", "fsync work"));
}

Test(breakdowns, errors_in_the_work_file)
{
    break_each(&jobs[BEST], LIST("ftruncate best.work", "pwrite best.work", "fsync best.work",
                                 "rename statistics.safetensors", "unlink best.work"));
}

Test(breakdowns, short_writes_change_nothing)
{
    write_source(2);
    EACH (job, jobs) {
        struct course course = course_of(job);
        start_afresh(job);
        struct run *run = run_job(job, 2, (struct launch){ .fault = "pwrite:0:short" });
        cr_assert(expect_success(run)->was_struck);
        expect_result(&course);
    }
}

/* Whether a file that matches was written in the first `end` changes, and not synced since. */
static bool is_unsynced(const char **changes, size_t end, const char *glob)
{
    while (end && !matches(text("@(pwrite|ftruncate|fsync) %s *", glob), changes[end - 1]))
        end--;
    return end && !matches("fsync *", changes[end - 1]);
}

/* The next layer writes while a resume point is saved, but the point does not vouch for that. */
static bool is_synced_for_point(const char **changes, size_t end, const char *glob)
{
    size_t points = 0, syncs = 0, writes = 0;

    for (size_t i = 0; i <= end; i++) {
        points += matches("rename *.resume *", changes[i]);
        syncs += matches(text("fsync %s *", glob), changes[i]);
        writes += matches(text("pwrite %s *", glob), changes[i]);
    }
    return !writes || syncs >= points;
}

static void expect_durable_rename(const char **changes, size_t i)
{
    bool is_point = matches("rename *.resume *", changes[i]);
    size_t next = i + 1;

    cr_assert(!is_unsynced(changes, i, strrchr(changes[i], ' ') + 1), "%s", changes[i]);
    for (const char *const *file = LIST("best.work", "stat*.safetensors.partial"); *file; file++)
        cr_assert(is_point ? is_synced_for_point(changes, i, *file)
                           : !is_unsynced(changes, i, *file),
                  "%s before %s", changes[i], *file);
    while (is_point && changes[next] && matches("pwrite *", changes[next]))
        next++;
    cr_assert(changes[next] && matches("fsync @(work|out|docs|.requant) ", changes[next]),
              "no folder is synced after %s", changes[i]);
}

/* A power cut keeps only what was synced. */
Test(breakdowns, all_that_a_name_vouches_for_is_synced_before_it)
{
    write_source(3);
    EACH (job, jobs) {
        const char *log = course_of(job).changes, **changes = lines_like(log, "*");
        cr_assert_geq(count_lines(log, "rename *"), 3);
        for (size_t i = 0; changes[i]; i++)
            if (matches("rename *", changes[i]))
                expect_durable_rename(changes, i);
    }
}

Test(breakdowns, signals_stop_each_job_at_once)
{
    write_source(2);
    EACH (job, jobs) {
        struct course course = course_of(job);
        int number = (job - jobs) % 2 ? SIGINT : SIGTERM;
        size_t writes = count_lines(course.changes, "pwrite *");

        start_afresh(job);
        struct run *run =
            REQUANT_STOPPED(job->words, .fault = text("pwrite:%zu:stop", writes * 2 / 3),
                            .variable = "CHANGE_LOG=changes", .has_one_core = true);
        size_t logged = file_size("changes");
        kill(run->pid, number);
        expect_exit(finish_run(run), 128 + number,
                    LIST(number == SIGINT ? "SIGINT" : "SIGTERM", "the same command continues"));
        cr_assert_eq(file_size("changes"), logged, "%s went on", run->command);
        expect_recovery(&course);
    }
}
