/* With --json, all that is said is JSON. */
#include <math.h>

#include "tests/support/batch.h"

SUITE(events);

static json_object *last_of(json_object *events)
{
    cr_assert_gt(json_object_array_length(events), 0);
    return json_object_array_get_idx(events, json_object_array_length(events) - 1);
}

Test(events, every_command_reports_progress_to_its_end)
{
    const char *const *commands[] = {
        CONVERT("--json", "--compress"),
        CONVERT("--json", "--dtype", "fp16", "--force", "--part", "1/2"),
        SMOOTH("--json", "--force", "--method", "best"),
        CALIBRATE("--json"),
        EVAL("out", "--json"),
        VERIFY("out"),
    };

    write_inputs(LLAMA(.hidden = 32, .is_sharded = true));
    EACH (words, commands) {
        struct run *run = REQUANT(*words);
        json_object *last = last_of(events_of(run, "progress"));
        cr_assert_null(json_at(json_result(run), "/type"));
        cr_assert(count_at(last, "/done") > 0 &&
                      count_at(last, "/done") == count_at(last, "/total"),
                  "%s:\n%s", run->command, run->err);
    }
}

Test(events, each_layer_is_reported)
{
    write_inputs(LLAMA(.layers = 3, .hidden = 32));
    json_object *events = events_of(REQUANT(CALIBRATE("--json")), "progress");
    size_t first = json_object_array_length(events) - 4;

    cr_assert_str_eq(string_at(events, text("/%zu/activity", first - 1)), "measuring");
    for (size_t i = 0; i < 4; i++) {
        cr_assert_eq(count_at(events, text("/%zu/done", first + i)), i);
        cr_assert_str_eq(string_at(events, text("/%zu/unit", first + i)), "layers");
    }
}

Test(events, notes_and_warnings_with_any_bytes_in_them)
{
    struct model *source = LLAMA(0);

    set_value(add_random(source, "odd\"\n\033name", BF16, SHAPE(4)), 0, NAN);
    write_model(source, "src");
    write_text("src/not-utf8-\xff", "");
    struct run *run = expect_success(REQUANT(CONVERT("--json", "--part", "1/2")));
    cr_assert_eq(json_object_array_length(events_of(run, "warning")), 2);
    expect_text(string_at(last_of(events_of(run, "warning")), "/message"), "odd\"\n\033name");
    expect_text(string_at(last_of(events_of(run, "note")), "/message"), "1 of the 2 parts");

    run = expect_success(REQUANT(CONVERT("--json", "--quiet", "--force")));
    cr_assert_eq(json_object_array_length(events_of(run, "warning")), count_lines(run->err, "*"));
}

Test(events, a_terminal_gets_no_bar)
{
    write_model(LLAMA(0), "src");
    struct run *run = expect_success(REQUANT(CONVERT("--json"), .columns = 80));

    cr_assert_str_eq(string_at(last_of(events_of(run, "*")), "/activity"), "writing");
}

static json_object *expect_error(struct run *run, int status, const char *phrase)
{
    json_object *error = last_of(events_of(run, "*"));

    cr_assert_eq(run->status, status, "%s:\n%s", run->command, run->err);
    cr_assert_eq(json_object_array_length(events_of(run, "error")), 1);
    cr_assert_eq(count_at(error, "/exit_status"), status);
    expect_text(string_at(error, "/message"), phrase);
    return error;
}

Test(events, failures_are_on_both_streams)
{
    const struct {
        const char *const *words, *fault;
        int status;
        const char *phrase;
    } cases[] = {
        { LIST("--json"), NULL, 2, "unknown command" },
        { LIST("covert", "--json"), NULL, 2, "covert" },
        { LIST("convert", "--json"), NULL, 2, "SRC DST" },
        { CONVERT("--bogus", "--json"), NULL, 2, "--bogus" },
        { CONVERT("--threads", "0", "--json"), NULL, 2, "--threads" },
        { CONVERT("--json", "--dtype"), NULL, 2, "--dtype" },
        { LIST("convert", "no\"\n\xff", "out", "--json"), NULL, 2, "no\"\n" },
        { CONVERT("--json", "--max-memory", "1M"), NULL, 2, "memory cap" },
        { CONVERT("--json", "--quiet"), "pwrite:2:ENOSPC", 1, "No space" },
        { CALIBRATE("--json"), "fsync:1:EIO", 1, "Input/output error" },
    };

    write_inputs(LLAMA(.hidden = 32));
    EACH (item, cases) {
        struct run *run = REQUANT(item->words, .fault = item->fault);
        json_object *error = expect_error(run, item->status, item->phrase);
        cr_assert(json_object_equal(printed_by(run), error), "%s", run->out);
    }
}

Test(events, a_result_keeps_stdout_to_itself)
{
    write_inputs(LLAMA(.hidden = 32));
    expect_success(REQUANT(QUANTIZE()));
    struct run *run = REQUANT(EVAL("out", "--max-kl", "1e-30", "--json"));
    expect_error(run, 1, "--max-kl");
    cr_assert_gt(number_at(printed_by(run), "/models/1/kl"), 0);

    remove_tree("out/model.safetensors");
    run = REQUANT(VERIFY("out"));
    expect_error(run, 1, "problem");
    cr_assert(json_at(printed_by(run), "/problems/0/message"));
}

Test(events, signals)
{
    static const int numbers[] = { SIGINT, SIGTERM };

    write_model(LLAMA(0), "src");
    EACH (number, numbers) {
        struct run *run = REQUANT_STOPPED(CONVERT("--json"), .fault = "pwrite:1:stop",
                                          .file = "00001-*", .has_one_core = true);
        kill(run->pid, *number);
        expect_error(finish_run(run), 128 + *number, *number == SIGINT ? "SIGINT" : "SIGTERM");
        cr_assert_str_empty(run->out);
    }
}
