#include "tests/support/run.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 300, MAX_WORDS = 64, MAX_TERMINAL_BYTES = 1 << 20 };

/* Holds "work", the current folder of a test, and "logs", where runs leave what they print. */
static const char *scratch;
static const char *case_name = "";

void enter_scratch(void)
{
    const char *parent = getenv("TMPDIR");
    char *path = text("%s/requant-test-XXXXXX", parent ? parent : "/tmp");

    require(mkdtemp(path), path);
    scratch = realpath(path, NULL);
    start_case("");
}

void leave_scratch(void)
{
    remove_tree(scratch);
}

void name_case(const char *name)
{
    case_name = *name ? text("[%s] ", name) : "";
}

void start_case(const char *name)
{
    const char *work = text("%s/work", scratch);

    name_case(name);
    remove_tree(work);
    require(mkdir(work, 0777) == 0 && chdir(work) == 0, work);
}

const char *current_case(void)
{
    return case_name;
}

static int open_terminal(unsigned short columns)
{
    int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    struct winsize size = { .ws_row = 24, .ws_col = columns };

    require(terminal >= 0 && !unlockpt(terminal) && !ioctl(terminal, TIOCSWINSZ, &size), "pty");
    return terminal;
}

static void redirect(int fd, const char *path)
{
    int opened = open(path, O_WRONLY | O_NOCTTY | O_CLOEXEC);
    require(opened >= 0 && dup2(opened, fd) == fd, path);
}

static void limit(int resource, size_t bytes)
{
    require(!bytes || setrlimit(resource, &(struct rlimit){ bytes, bytes }) == 0, "setrlimit");
}

static void keep_to_one_core(void)
{
    cpu_set_t cores;

    CPU_ZERO(&cores);
    CPU_SET(sched_getcpu(), &cores);
    require(sched_setaffinity(0, sizeof cores, &cores) == 0, "sched_setaffinity");
}

/* Almost nothing is inherited. A sanitizer's finding gets a status that requant never uses. */
static char **environment_for(const struct launch *launch, const char *logs)
{
    char **all = zeroed(MAX_WORDS * sizeof *all), **next = all;

    *next++ = "ASAN_OPTIONS=exitcode=99:verify_asan_link_order=0";
    *next++ = "UBSAN_OPTIONS=exitcode=99:halt_on_error=1:print_stacktrace=1";
    *next++ = "TSAN_OPTIONS=exitcode=99:halt_on_error=1:ignore_noninstrumented_modules=1";
    if (getenv("OMP_TOOL_LIBRARIES")) /* which that sanitizer needs */
        *next++ = text("OMP_TOOL_LIBRARIES=%s", getenv("OMP_TOOL_LIBRARIES"));
    *next++ = "OMP_WAIT_POLICY=passive"; /* tests run side by side */
    *next++ = text("FAULT_LOG=%s/struck", logs);
    if (!launch->is_bare)
        *next++ = "LD_PRELOAD=" FAULTS_PATH;
    if (launch->fault)
        *next++ = text("FAULT=%s", launch->fault);
    if (launch->file)
        *next++ = text("FAULT_FILE=%s", launch->file);
    for (char *rest = launch->variable ? text("%s", launch->variable) : NULL; rest;)
        *next++ = strsep(&rest, " ");
    if (launch->measures_memory)
        *next++ = text("PEAK_MEMORY_LOG=%s/peak", logs);
    return all;
}

static void become_requant(const struct launch *launch, const struct run *run)
{
    char *words[MAX_WORDS] = { "requant" };

    for (size_t i = 0; launch->words[i]; i++)
        words[i + 1] = text("%s", launch->words[i]);
    redirect(STDOUT_FILENO, launch->stdout_path ? launch->stdout_path : text("%s/out", run->logs));
    redirect(STDERR_FILENO, launch->columns ? ptsname(run->terminal) : text("%s/err", run->logs));
    if (launch->stdout_is_terminal)
        redirect(STDOUT_FILENO, ptsname(run->terminal));
    char **environment = environment_for(launch, run->logs);
    limit(RLIMIT_FSIZE, launch->file_size_limit);
    limit(RLIMIT_AS, launch->address_limit);
    limit(RLIMIT_DATA, launch->data_limit);
    if (launch->heeds_permissions && geteuid() == 0)
        require(prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE) == 0, "dropping root's access");
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (launch->closed_streams & 1u << fd)
            close(fd);
    if (launch->has_one_core)
        keep_to_one_core();
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* a failed test leaves no stopped program behind */
    alarm(HANG_SECONDS);
    execve(REQUANT_PATH, words, environment);
    require(false, REQUANT_PATH);
}

struct run *start_run(struct launch launch)
{
    static unsigned count;
    struct run *run = zeroed(sizeof *run);

    run->command = text("%s%s requant", case_name, launch.fault ? launch.fault : "");
    for (const char *const *word = launch.words; *word; word++)
        run->command = text("%s %s", run->command, *word);
    if (launch.file)
        run->command = text("%s (at %s)", run->command, launch.file);
    run->logs = text("%s/logs/%u", scratch, count++);
    write_text(text("%s/out", run->logs), "");
    write_text(text("%s/err", run->logs), "");
    run->terminal = launch.columns ? open_terminal(launch.columns) : -1;
    run->pid = fork();
    require(run->pid >= 0, "fork");
    if (run->pid == 0)
        become_requant(&launch, run);
    return run;
}

struct run *wait_until_stopped(struct run *run)
{
    int status;

    require(waitpid(run->pid, &status, WUNTRACED) == run->pid, "waitpid");
    cr_assert(WIFSTOPPED(status), "%s: ended before its fault", run->command);
    run->is_stopped = true;
    return run;
}

static const char *drain_terminal(int terminal)
{
    char *all = zeroed(MAX_TERMINAL_BYTES);
    size_t size = 0;

    for (ssize_t got; (got = read(terminal, all + size, MAX_TERMINAL_BYTES - size)) > 0;)
        size += got;
    close(terminal);
    return all;
}

struct run *finish_run(struct run *run)
{
    const char *peak_log = text("%s/peak", run->logs);
    int status;

    if (run->is_stopped)
        kill(run->pid, SIGCONT);
    const char *shown = run->terminal < 0 ? NULL : drain_terminal(run->terminal);
    require(waitpid(run->pid, &status, 0) == run->pid, "waitpid");
    run->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    run->out = read_file(text("%s/out", run->logs)).data;
    run->err = shown ? shown : read_file(text("%s/err", run->logs)).data;
    run->was_struck = exists(text("%s/struck", run->logs));
    run->peak_memory = exists(peak_log) ? strtoull(read_file(peak_log).data, NULL, 10) * KIB : 0;
    return run;
}

struct run *expect_exit(struct run *run, int status, const char *const *phrases)
{
    cr_assert_eq(run->status, status, "%s: status %d, not %d:\n%s", run->command, run->status,
                 status, run->err);
    for (; phrases && *phrases; phrases++)
        cr_assert(strstr(run->err, *phrases), "%s: no \"%s\" in:\n%s", run->command, *phrases,
                  run->err);
    cr_assert(status == 0 || !*run->out || strstr(run->out, "{\"type\":\"error\"") == run->out,
              "%s: failed, yet printed:\n%s", run->command, run->out);
    return run;
}

struct run *expect_success(struct run *run)
{
    return expect_exit(run, 0, NULL);
}

void expect_text(const char *whole, const char *phrase)
{
    cr_assert(strstr(whole, phrase), "%sno \"%s\" in:\n%s", case_name, phrase, whole);
}

void expect_no_text(const char *whole, const char *phrase)
{
    cr_assert(!strstr(whole, phrase), "%s\"%s\" in:\n%s", case_name, phrase, whole);
}

json_object *printed_by(const struct run *run)
{
    json_object *result = parse_strict_json(run->out, strlen(run->out));
    cr_assert(json_object_is_type(result, json_type_object), "%s: printed %s", run->command,
              run->out);
    return result;
}

json_object *json_result(struct run *run)
{
    return printed_by(expect_success(run));
}

size_t least_mib(const char *const *words)
{
    static const char flag[] = "--max-memory ";
    const char *advice = EXPECT_REFUSAL(REQUANT(words), flag)->err;
    return strtoul(strstr(advice, flag) + strlen(flag), NULL, 10);
}

void skip_if_sanitized(void)
{
    if (IS_SANITIZED)
        cr_skip_test("memory figures mean nothing under sanitizers");
}
