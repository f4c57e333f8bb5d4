/* A calibration that is stopped keeps its finished layers. */
#include <string.h>
#include <unistd.h>

#include "tests/support/batch.h"
#include "tests/support/mixture.h"

#define BOOKMARK OWN_STATS ".resume"
#define SMALL(...) LLAMA(.layers = 3, .hidden = 32, .intermediate = 32, __VA_ARGS__)

SUITE(bookmarks);

/* Kills it in the last layer, with results written beyond the last bookmark. */
static void interrupt(const char *const *words, size_t layers)
{
    const char *fault = text("fsync:%zu:kill", layers);
    expect_exit(REQUANT(words, .fault = fault, .file = "stat*.safetensors.partial"), KILLED, NULL);
}

/* Runs the command, and returns how many layers it took for done. */
static size_t layers_kept(const char *const *words)
{
    remove_tree("changes");
    struct run *run = expect_success(REQUANT(words, .variable = "CHANGE_LOG=changes"));
    json_object *events = events_of(run, "progress"), *first = json_at(events, "/0");

    for (size_t i = 1; !strcmp(string_at(first, "/activity"), "measuring"); i++)
        first = json_object_array_get_idx(events, i);
    cr_assert_str_eq(string_at(first, "/activity"), "calibrating");
    cr_assert_eq(count_lines(run->err, "*continuing an earlier calibration*"),
                 count_at(first, "/done") > 0);
    return count_at(first, "/done");
}

static size_t results_written(void)
{
    return count_lines(read_file("changes").data, "pwrite stat*.safetensors.partial *");
}

Test(bookmarks, finished_layers_are_not_run_again)
{
    const char *const *commands[] = { SMOOTH("--json"), BEST("--json"), CALIBRATE("--json") };

    EACH (words, commands) {
        start_case(text("command %td", words - commands));
        write_inputs(SMALL());
        cr_assert_eq(layers_kept(*words), 0);
        /* The header and the 12 groups' sensitivities come first, each with a checksum. */
        size_t per_layer = (results_written() - 2 * (1 + 12)) / 3;
        remove_tree("changes");
        const char *wanted = exists("out") ? fingerprint("out") : fingerprint(".");
        remove_tree("out");
        remove_tree(STATS);

        interrupt(*words, 3);
        cr_assert_eq(layers_kept(*words), 2);
        cr_assert(per_layer > 0 && results_written() == per_layer);
        remove_tree("changes");
        expect_fingerprint(exists("out") ? "out" : ".", wanted);
    }
}

Test(bookmarks, experts_and_a_prediction_layer_continue_to_the_same_bytes)
{
    const char *const *commands[] = { SMOOTH("--json", "--scheme", "w8a8-static"), BEST("--json") };

    EACH (words, commands) {
        start_case(text("command %td", words - commands));
        write_inputs(MIXTURE(.predicts = words == commands));
        const char *wanted = clean_fingerprint(*words);
        interrupt(*words, 2);
        cr_assert_eq(layers_kept(*words), 1);
        expect_finished(wanted);
    }
}

Test(bookmarks, a_full_disk_keeps_the_layers_too)
{
    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(BEST());

    EXPECT_FAILURE(REQUANT(BEST(), .fault = "fsync:3:ENOSPC", .file = "best.work"), "No space");
    cr_assert_eq(layers_kept(BEST("--json")), 2);
    expect_finished(wanted);
}

/* The header has six 64-bit fields; the states follow. */
Test(bookmarks, a_damaged_one_starts_again)
{
    static const size_t offsets[] = { 7, 8, 16, 24, 32, 40, 48, 5000 };

    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(SMOOTH());
    EACH (offset, offsets) {
        name_case(text("byte %zu", *offset));
        interrupt(SMOOTH(), 2);
        flip_byte(BOOKMARK, *offset);
        cr_assert_eq(layers_kept(SMOOTH("--json")), 0, "%s", current_case());
        expect_finished(wanted);
        remove_tree("out");
    }
}

#define PARTIAL STATS ".partial"

static size_t offset_in_partial(const char *tensor)
{
    struct bytes file = read_file(PARTIAL);
    size_t length = load_code(I64, file.data, 0);

    return 8 + length +
           count_at(parse_strict_json(file.data + 8, length), text("/%s/data_offsets/0", tensor));
}

static void expect_new_start(struct bytes wanted)
{
    struct run *run =
        EXPECT_REMARK(REQUANT(CALIBRATE()), "starting the calibration again", PARTIAL);

    expect_no_text(run->err, "continuing");
    cr_assert(same_bytes(read_file(STATS), wanted), "%s", current_case());
    remove_tree(STATS);
}

Test(bookmarks, no_damaged_result_is_kept)
{
    static const char *const tensors[] = { "model.layers.0.self_attn.q_proj.divisors",
                                           "model.layers.1.mlp.gate_proj.summary",
                                           "model.layers.1.mlp.down_proj.divisors",
                                           "model.layers.1.mlp.peak", "checksums" };

    write_inputs(SMALL());
    expect_success(REQUANT(CALIBRATE()));
    struct bytes wanted = read_file(STATS);
    remove_tree(STATS);
    EACH (tensor, tensors) {
        name_case(*tensor);
        interrupt(CALIBRATE(), 3);
        flip_byte(PARTIAL, offset_in_partial(*tensor));
        expect_new_start(wanted);
    }

    name_case("version 1");
    interrupt(CALIBRATE(), 3);
    struct bytes file = read_file(PARTIAL);
    strstr(file.data + 8, "statistics\":\"2")[strlen("statistics\":\"")] = '1';
    write_file(PARTIAL, file.data, file.size);
    expect_new_start(wanted);
}

/* The file has no name, but the stopped program holds it open. */
static const char *spill_file_of(const struct run *run)
{
    for (int fd = 0; fd < 64; fd++) {
        const char *path = text("/proc/%d/fd/%d", (int)run->pid, fd);
        char target[4096] = "";
        if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, "requant-states"))
            return path;
    }
    cr_assert_fail("nothing has spilled");
    return NULL;
}

Test(bookmarks, spilled_states_that_are_damaged_are_not_used)
{
    write_model(LLAMA(.hidden = 256), "src");
    write_ids(32, 256);
    const char *cap = text("%zuM", least_mib(CALIBRATE("--max-memory", "1M")));
    struct run *run =
        REQUANT_STOPPED(CALIBRATE("--max-memory", cap), .fault = "fsync:1:stop", .file = PARTIAL);

    flip_byte(spill_file_of(run), 5000);
    EXPECT_FAILURE(finish_run(run), "hidden states", "damaged");
    cr_assert(!exists(STATS));
}

Test(bookmarks, a_lost_or_shortened_file_starts_again)
{
    static const struct {
        const char *path;
        size_t size; /* 0: it is lost */
    } losses[] = { { BOOKMARK, 0 }, { BOOKMARK, 5000 },          { WORK, 0 },
                   { WORK, 5000 },  { OWN_STATS ".partial", 0 }, { OWN_STATS ".partial", 100 } };

    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(BEST());
    EACH (loss, losses) {
        name_case(text("%zu bytes of %s", loss->size, loss->path));
        interrupt(BEST(), 2);
        resize_file(loss->path, loss->size);
        if (!loss->size)
            remove_tree(loss->path);
        cr_assert_eq(layers_kept(BEST("--json")), 0, "%s", current_case());
        expect_finished(wanted);
        remove_tree("out");
    }
}

static void expect_bookmark_is_passed_over(const char *const *words, const char *wanted)
{
    interrupt(words, 3);
    struct bytes foreign = read_file(BOOKMARK);
    remove_tree("out");

    write_inputs(SMALL());
    interrupt(SMOOTH(), 3);
    write_file(BOOKMARK, foreign.data, foreign.size);
    cr_assert_eq(layers_kept(SMOOTH("--json")), 0);
    expect_finished(wanted);
    remove_tree("out");
}

Test(bookmarks, that_of_another_model_text_or_method_starts_again)
{
    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(SMOOTH());

    expect_bookmark_is_passed_over(BEST(), wanted);
    write_ids(4, 30);
    expect_bookmark_is_passed_over(SMOOTH(), wanted);
    write_inputs(SMALL(.seed = 1));
    expect_bookmark_is_passed_over(SMOOTH(), wanted);
}

Test(bookmarks, a_changed_command_is_refused_and_costs_no_layer)
{
    write_inputs(SMALL());
    set_modified("src/model.safetensors", 1000);
    const char *wanted = clean_fingerprint(BEST());

    interrupt(BEST(), 3);
    EXPECT_REFUSAL(REQUANT(BEST("--samples", "2")), "calibration text", "--force");
    EXPECT_REFUSAL(REQUANT(BEST("--scheme", "w8a16")), "scheme", "w8a16");
    EXPECT_REFUSAL(REQUANT(BEST("--compress")), "compress");
    EXPECT_REFUSAL(REQUANT(SMOOTH()), "method");
    set_modified("src/model.safetensors", 2000);
    EXPECT_REFUSAL(REQUANT(BEST()), "model.safetensors has changed");
    set_modified("src/model.safetensors", 1000);
    expect_success(REQUANT(BEST("--dry-run")));
    cr_assert_eq(layers_kept(BEST("--json", "--force")), 2);
    expect_finished(wanted);
}

Test(bookmarks, force_takes_no_layer_from_another_scheme)
{
    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(BEST());

    interrupt(BEST("--scheme", "w8a16"), 3);
    cr_assert_eq(layers_kept(BEST("--json", "--force")), 0);
    expect_finished(wanted);
}

Test(bookmarks, calibrate_takes_no_layer_from_other_text)
{
    write_inputs(SMALL());
    expect_success(REQUANT(LIST("calibrate", "src", "clean", "--calib", IDS)));

    interrupt(CALIBRATE("--samples", "2"), 3);
    EXPECT_REFUSAL(REQUANT(CALIBRATE()), STATS ".resume", "other text");
    remove_tree(STATS ".resume");
    cr_assert_eq(layers_kept(CALIBRATE("--json")), 0);
    cr_assert(same_bytes(read_file(STATS), read_file("clean")) && !exists(STATS ".resume"));
}

Test(bookmarks, a_damaged_work_file_is_never_published)
{

    write_inputs(SMALL());
    interrupt(BEST(), 3);
    flip_byte(WORK, file_size(WORK) / 4);
    EXPECT_REFUSAL(REQUANT(BEST()), "best.work", "damaged", "delete");
    cr_assert(!exists("out/config.json"));
    remove_tree(OWN_STATS);
    expect_success(REQUANT(BEST()));
}

Test(bookmarks, one_that_outlives_its_calibration_is_removed)
{
    write_inputs(SMALL());
    const char *wanted = clean_fingerprint(SMOOTH());

    /* The first two clear the way for a new calibration. */
    expect_exit(REQUANT(SMOOTH(), .fault = "unlink:3:kill", .file = "*.resume"), KILLED, NULL);
    cr_assert(exists(OWN_STATS) && exists(BOOKMARK));
    expect_no_text(expect_success(REQUANT(SMOOTH()))->err, "calibrating");
    expect_finished(wanted);
}
