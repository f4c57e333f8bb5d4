/* What is printed, and where. */
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/expect.h"

#define CLEAR_LINE "\r\033[K"

SUITE(reporting);

static size_t total_bytes(const struct model *model, size_t *count)
{
    size_t bytes = 0;

    *count = 0;
    EACH_TENSOR (tensor, model) {
        bytes += tensor_bytes(tensor);
        ++*count;
    }
    return bytes;
}

Test(reporting, json_has_the_true_figures)
{
    struct model *source = LLAMA(.is_fp8 = true, .is_sharded = true);
    size_t count;

    write_model(source, "src");
    json_object *result = json_result(REQUANT(QUANTIZE("--json")));
    cr_assert_eq(count_at(result, "/input_bytes"), total_bytes(source, &count));
    cr_assert_eq(count_at(result, "/output_bytes"), total_bytes(read_output("out"), &count));
    cr_assert_eq(count_at(result, "/tensors"), count);
    cr_assert_eq(count_at(result, "/shards"), 3);
    expect_json(json_at(result, "/layers"), "{'w8a8': 14, 'float': 2}");
}

Test(reporting, the_summary_goes_to_stdout)
{
    write_model(LLAMA(0), "src");
    const char *out = expect_success(REQUANT(QUANTIZE()))->out;

    cr_assert(matches("Wrote out\n*size*from*tensors: 35*bfloat16*w8a8*14 layers*time*", out), "%s",
              out);
}

Test(reporting, quiet_prints_nothing_but_errors_and_json)
{
    write_model(LLAMA(0), "src");
    write_text("src/pytorch_model.bin", "would get a note");
    struct run *run = expect_success(REQUANT(CONVERT("--quiet"), .columns = 80));
    cr_assert(!*run->out && !*run->err, "%s%s", run->out, run->err);
    cr_assert_eq(count_at(json_result(REQUANT(CONVERT("--quiet", "--json"))), "/tensors"), 21);
    EXPECT_REFUSAL(REQUANT(QUANTIZE("--quiet", "--json")), "\"type\":\"error\"");
}

Test(reporting, a_result_that_cannot_be_printed_is_a_failure)
{
    write_model(LLAMA(0), "src");
    EXPECT_FAILURE(REQUANT(CONVERT("--json"), .stdout_path = "/dev/full"), "cannot print");
    EXPECT_FAILURE(REQUANT(LIST("inspect", "src", "--json"), .stdout_path = "/dev/full"),
                   "cannot print");
    EXPECT_FAILURE(REQUANT(LIST("verify", "src"), .stdout_path = "/dev/full"), "cannot print");
    EXPECT_FAILURE(REQUANT(LIST("inspect", "src"), .closed_streams = 1 << STDOUT_FILENO),
                   "cannot print");
}

Test(reporting, no_file_takes_the_place_of_a_closed_stream)
{
    struct model *source = LLAMA(0);

    write_model(source, "src");
    struct run *run = REQUANT_STOPPED(CONVERT("--quiet"), .closed_streams = 07,
                                      .fault = "pwrite:1:stop", .file = "00001-*");
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        struct stat status;
        cr_assert(stat(text("/proc/%d/fd/%d", run->pid, fd), &status) || !S_ISREG(status.st_mode),
                  "descriptor %d is a file", fd);
    }
    expect_success(finish_run(run));
    expect_converted(source, "out", BF16);
}

/* With the fake clock, each of the 11 files takes a second. */
static const char *progress_of(unsigned short columns)
{
    remove_tree("out");
    write_model(LLAMA(.layers = 8, .is_sharded = true), "src");
    return expect_success(REQUANT(CONVERT(), .variable = "FAKE_CLOCK=1", .columns = columns))->err;
}

Test(reporting, a_log_gets_plain_lines_now_and_then)
{
    const char *log = progress_of(0);
    int lines = 0;

    cr_assert(matches("requant: writing: 0%*\nrequant: writing: *%, * of *B/s, * left\n", log),
              "%s", log);
    cr_assert_null(strpbrk(log, "\r\033"));
    for (const char *at = log; (at = strchr(at, '\n')); at++)
        lines++;
    cr_assert(lines > 2 && lines < 11, "%s", log);
}

Test(reporting, a_terminal_gets_a_bar_that_is_cleared_in_the_end)
{
    const char *shown = progress_of(100);

    cr_assert(matches("*writing \\[#*.]*% *B/s, * left*100%*\r\033\\[K", shown), "%s", shown);
    expect_no_text(shown, "\n");
}

Test(reporting, the_bar_never_wraps)
{
    const char *shown = progress_of(30);

    expect_text(shown, "writing");
    expect_text(shown, CLEAR_LINE);
    for (const char *at = shown; (at = strstr(at, CLEAR_LINE));) {
        at += strlen(CLEAR_LINE);
        cr_assert_lt(strcspn(at, "\r"), 30);
    }
}

Test(reporting, an_error_replaces_the_bar)
{
    write_model(LLAMA(0), "src");
    EXPECT_FAILURE(REQUANT(CONVERT(), .fault = "pwrite:2:EIO", .columns = 80),
                   CLEAR_LINE "requant: error: ");
}

Test(reporting, a_dumb_terminal_is_a_log)
{
    write_model(LLAMA(0), "src");
    struct run *run = REQUANT(CONVERT(), .variable = "TERM=dumb", .columns = 80);
    expect_no_text(EXPECT_REMARK(run, "requant: writing")->err, "\033");
}
