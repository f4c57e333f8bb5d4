#include "tests/fuzz/targets.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/input.h"
#include "formats/hub/listing.h"
#include "src/calibrate/fingerprint.h"
#include "src/calibrate/statistics_report.h"
#include "src/job/fit_model.h"
#include "src/job/inspect_model.h"
#include "src/job/verify_folder.h"
#include "src/job/write_model.h"
#include "src/plan/planner.h"
#include "src/source/reader.h"
#include "src/verify/verify.h"
#include "tests/fuzz/bundle.h"

enum { MOST_CPU_SECONDS = 20 };

static void ignore_message(struct reporter *self, enum report_level level, const char *text)
{
    (void)self, (void)level, (void)text;
}

static void ignore_progress(struct reporter *self, const struct progress *progress)
{
    (void)self, (void)progress;
}

static struct reporter reporter = { ignore_message, ignore_progress };
static struct resources resources = { 1, 1024 * GIB, .reporter = &reporter };
static struct error err;

/* Takes the status of each step. */
static bool passed(int status)
{
    if ((status != 0) != has_error(&err) || (status && !*err.message))
        abort();
    err = (struct error){ 0 };
    return status == 0;
}

static bool inspect(void)
{
    struct inspection result = { 0 };
    bool is_sound = passed(inspect_model("src", &resources, &result, &err)) &&
                    !result.findings.of[FINDING_PROBLEM].count;

    inspection_free(&result);
    return is_sound;
}

static bool verify(enum engine engine)
{
    struct verify_result result = { 0 };
    struct target target = { .engine = engine };
    bool is_sound = passed(verify_folder("src", target, &resources, &result, &err)) &&
                    !result.findings.of[FINDING_PROBLEM].count;

    findings_free(&result.findings);
    return is_sound;
}

static bool fit(void)
{
    struct fit_request request = { "src", .device_memory = 24 * GIB, .count = 2 };
    struct fit_result result = { 0 };
    bool is_sized = passed(fit_model(&request, &resources, &result, &err));

    arena_free(&result.arena);
    return is_sized;
}

static bool dry_run(const struct scheme *scheme, enum format format)
{
    struct write_request request = { "src",
                                     "out",
                                     { .scheme = scheme, .method = METHOD_RTN, .format = format },
                                     .is_dry_run = true };
    struct write_result result;
    bool is_planned = passed(write_model(&request, &resources, &result, &err));

    write_result_free(&result);
    return is_planned;
}

/* The codecs trust the shapes that pairing has passed. Both ends of each tensor are read. */
static void decode_all(void)
{
    struct checkpoint *source = checkpoint_open("src", &err);
    struct reader reader = reader_make(&resources.kernels);
    float values[1000];

    passed(!source);
    for (size_t i = 0; source && i < source->tensors.count; i++) {
        const struct tensor *tensor = &source->tensors.items[i];
        uint64_t all = tensor->rows * tensor->cols, count = MIN(all, COUNT_OF(values));
        if (tensor->scale && count)
            passed(reader_read_at(&reader, tensor, 0, values, count, &err) ||
                   reader_read_at(&reader, tensor, all - count, values, count, &err));
    }
    reader_release(&reader);
    checkpoint_close(source);
}

static bool plan_all(void)
{
    if (!dry_run(NULL, FORMAT_NONE))
        return false;
    decode_all();
    dry_run(scheme_with(CODE_INT8, CODE_FLOAT, false), FORMAT_COMPRESSED_TENSORS);
    dry_run(DEFAULT_SCHEME, FORMAT_ASCEND_LEGACY);
    return true;
}

static bool run_header(void)
{
    inspect();
    return plan_all();
}

static bool run_config(void)
{
    bool is_sized = fit();
    return run_header() || is_sized;
}

static bool run_description(void)
{
    bool is_sound = verify(ENGINE_NONE);

    verify(ENGINE_MINDIE);
    return plan_all() && is_sound;
}

static bool sample(const char *path)
{
    struct text_request request = { path, .count = 8, .length = 64 };
    struct sample_set samples = { 0 };
    bool is_read = path_exists(path) && passed(samples_load(&samples, &request, TEXT_FOR_EVALUATION,
                                                            "src", 1000, &reporter, &err));

    samples_free(&samples);
    return is_read;
}

static bool run_text(void)
{
    return sample("text.txt") || sample("text.json") || sample("text.jsonl") ||
           sample("text.jsonl.zst");
}

static bool plan_with(const struct statistics *statistics, enum format format)
{
    struct plan_options options = { .scheme = scheme_with(CODE_INT8, CODE_INT8, true),
                                    .method = METHOD_SMOOTH,
                                    .format = format };
    static const struct side_files none;
    struct plan_inputs inputs = { statistics->model->checkpoint, &none, &options,
                                  .statistics = statistics };
    struct plan *plan = plan_make(&inputs, &reporter, &err);
    struct findings findings = { 0 };
    unsigned features;
    bool is_planned = passed(!plan || review_plan(plan, "out", &findings, &features, &err) ||
                             findings_enforce(&findings, &reporter, &err));

    findings_free(&findings);
    plan_free(plan);
    return is_planned;
}

/* The model's hash is taken to be 0 in either version, so that both files can be mutated. Few
 * mutations get past the checksums of version 2, so the seeds of version 1 test the values. */
static struct statistics *open_statistics(struct model *model)
{
    struct error ignored = { 0 };
    struct statistics *statistics = statistics_open("statistics", model, 0, &ignored);

    return statistics ? statistics
                      : statistics_open("statistics", model, version_1_fingerprint(model, 0), &err);
}

static bool run_statistics(void)
{
    struct checkpoint *source = checkpoint_open("src", &err);
    struct model *model = source ? model_open(source, &err) : NULL;
    struct statistics *statistics = model ? open_statistics(model) : NULL;
    bool is_used = passed(!statistics);

    if (is_used) {
        statistics_report(statistics, &reporter);
        plan_with(statistics, FORMAT_ASCEND);
        is_used = plan_with(statistics, FORMAT_COMPRESSED_TENSORS);
    }
    statistics_close(statistics);
    model_close(model);
    checkpoint_close(source);
    return is_used;
}

/* And the run folder's files. A receipt is an entry of the manifest. */
static bool run_manifest(void)
{
    dry_run(NULL, FORMAT_NONE);
    return verify(ENGINE_NONE);
}

static bool run_seek_table(void)
{
    struct input_file file;
    char bytes[100];
    bool is_read = passed(input_open_shard(&file, "src/model.safetensors.zst", &err));

    for (uint64_t at = 0; is_read && at < file.size; at += file.size / 8 + 1) {
        input_advise(&file, at, file.size, POSIX_FADV_NORMAL);
        is_read = passed(input_read(&file, at, bytes, MIN(sizeof bytes, file.size - at), &err));
    }
    input_close(&file);
    return inspect() && is_read;
}

/* The bundle's text stands for an answer of the hub, and for a model's name. */
static bool run_hub(void)
{
    struct arena arena = { 0 };
    hub_entry_list entries = { 0 };
    struct hub_name name;
    size_t size = 0;
    char *text = read_whole_file("src/config.json", MIB, &size, &err);
    struct span answer = { text, size };
    bool is_sound = passed(!text);

    if (is_sound) {
        is_sound = passed(hub_parse_tree("name", answer, &entries, &arena, &err));
        is_sound |= passed(!hub_parse_commit("name", answer, &arena, &err));
        is_sound |= is_hub_name(text) && passed(hub_name_parse(&name, text, &arena, &err));
    }
    for (size_t i = 0; i < entries.count; i++)
        if (strstr(arena_printf(&arena, "/%s/", entries.items[i].path), "/../") ||
            *entries.items[i].path == '/')
            abort();
    free(entries.items);
    free(text);
    arena_free(&arena);
    return is_sound;
}

static const struct fuzz_target {
    const char *name;
    bool (*run)(void);
} targets[] = {
    { "header", run_header },           { "config", run_config },  /* and the index */
    { "description", run_description }, { "tokenizer", run_text }, /* only its seeds differ */
    { "tiktoken", run_text },           { "text", run_text },
    { "statistics", run_statistics },   { "manifest", run_manifest },
    { "seek-table", run_seek_table },   { "hub", run_hub },
};

const struct fuzz_target *fuzz_target_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (text_is(name, targets[i].name))
            return &targets[i];
    return NULL;
}

static void give_up(int number)
{
    (void)number;
    abort();
}

/* Not the clock's time, which a busy or paused machine would spend too. */
static void allow_cpu_seconds(int seconds)
{
    signal(SIGVTALRM, give_up);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){ .it_value.tv_sec = seconds }, NULL);
}

bool fuzz_target_run(const struct fuzz_target *target, const void *bytes, size_t size)
{
    char scratch[4096];
    int home = open(".", O_PATH);

    snprintf(scratch, sizeof scratch, "%s/requant-fuzz-XXXXXX",
             getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    if (home < 0 || !mkdtemp(scratch) || chdir(scratch))
        abort();
    resources.kernels = kernels_for(0);
    bundle_unpack(bytes, size);
    allow_cpu_seconds(MOST_CPU_SECONDS);
    bool is_accepted = target->run();
    allow_cpu_seconds(0);
    bundle_remove();
    if (fchdir(home) || close(home) || rmdir(scratch))
        abort();
    return is_accepted;
}
