#include "src/job/fit_model.h"

#include <libgen.h>
#include <string.h>

#include "formats/hub/listing.h"
#include "formats/pooling.h"
#include "src/model/sketch.h"
#include "src/plan/planner.h"
#include "src/policy/four_bit.h"
#include "src/verify/verify.h"

struct job {
    const struct fit_request *request;
    struct reporter *reporter;
    struct fit_result *result;
    struct checkpoint *source;
    struct deployment deployment;
    struct parallelism asked; /* with both sizes */
    bool has_packed_codes;
};

static bool has_shards(const char *folder, struct arena *arena)
{
    struct error ignored = { 0 };
    const char **names = list_folder(folder, arena, &ignored);

    while (names && *names && !is_shard_name(*names))
        names++;
    return names && *names;
}

static int open_config(struct job *job, struct error *err)
{
    const char *path = job->request->source;
    struct checkpoint *source = job->source = checkpoint_locate(path, err);

    if (!source)
        return -1;
    if (source->folder) {
        job->result->folder = path;
        path = arena_printf(&source->arena, "%s/" CONFIG_NAME, source->folder);
    } else if (ends_with(path, ".json")) {
        source->folder = dirname(arena_printf(&source->arena, "%s", path));
    } else {
        return refuse(err, "%s: %s; give a model's folder, or its " CONFIG_NAME, path,
                      path_exists(path) ? "has no config" : "no such folder");
    }
    source->config = json_load(path, err);
    return source->config ? 0 : -1;
}

/* Refuses an encoding of which no command could make anything. */
static int sketch_source(struct job *job, struct error *err)
{
    struct dialect dialect = { 0 };
    int status = dialect_read(&dialect, NULL, job->source->config, err);

    if (!status && checkpoint_sketch(job->source, err))
        status = refuse(err, "without its weights, only a model whose tensors requant knows can be "
                             "sized; download it first");
    if (!status)
        job->result->stored = apply_stored_encoding(job->source, &dialect);
    job->has_packed_codes = dialect.has_packed_codes;
    dialect_close(&dialect);
    return status;
}

static int open_source(struct job *job, struct error *err)
{
    struct arena *arena = &job->result->arena;
    struct error why = { 0 };

    if (open_config(job, err) || deployment_read(&job->deployment, job->source, arena, err))
        return -1;
    struct checkpoint *whole =
        job->result->folder && has_shards(job->source->folder, &job->source->arena)
            ? checkpoint_open(job->request->source, &why)
            : NULL;
    if (whole) {
        checkpoint_close(job->source);
        job->source = whole;
        job->deployment.config = config_of_text_model(whole->config);
        job->result->has_weights = true;
        job->has_packed_codes = whole->dialect.has_packed_codes;
        job->result->stored =
            (struct stored_size){ whole->shards.tensors.count, checkpoint_bytes(whole) };
        shards_report(&whole->shards, job->reporter);
        return 0;
    }
    if (has_error(&why))
        report_note(job->reporter, "going by " CONFIG_NAME " alone: %s", why.first.text);
    return sketch_source(job, err);
}

/* Without a remedy of the kind "use --flag", which names another command's flags. */
static const char *first_finding(struct job *job, const struct findings *findings,
                                 enum finding_kind kind)
{
    if (!findings->of[kind].count)
        return NULL;
    const struct finding *first = findings->of[kind].items;
    return arena_printf(&job->result->arena, "%s",
                        starts_with(first->remedy, "use ") ? first->cause : first->text);
}

static bool has_fp8(struct target target, struct arena *arena)
{
    struct folder_traits traits = { NULL, target_resolve(&target, FORMAT_NONE), HAS_FP8 };

    return target.device && !target_objection(&target, traits, FINDING_PROBLEM, arena) &&
           !target_objection(&target, traits, FINDING_DOUBT, arena);
}

static void choose_8_bit(const struct job *job, struct plan_options *options)
{
    options->scheme = default_scheme(options, job->source, true);
    if (!has_codes(options->scheme, CODE_INT8) ||
        (is_static(options->scheme) && !can_calibrate(job->source, !job->result->has_weights)))
        options->scheme = DEFAULT_SCHEME;
}

/* As `convert` with the option's dtype, or `quantize` if there is none. */
static void choose_options(const struct job *job, struct fit_option *option, enum dtype dtype)
{
    const struct checkpoint *source = job->source;
    struct plan_options *options = &option->options;
    const struct scheme *scheme = scheme_named(option->name);

    *options = (struct plan_options){ .dtype = dtype, .target = job->request->target };
    enum format format = target_resolve(&options->target,
                                        target_format_for(options->target, scheme, source->config));
    if (dtype)
        return;

    options->format = format;
    options->scheme = scheme;
    options->has_scheme = true;
    options->cache_code = job->request->cache_code;
    if (has_codes(scheme, CODE_INT8))
        choose_8_bit(job, options);
    else
        four_bit_choose_layers(options, source, can_calibrate(source, !job->result->has_weights));
    options->method = can_repack(options, source) ? METHOD_RTN : METHOD_SMOOTH;
    options->calibrates_mtp = (is_static(options->scheme) || is_static(options->beside_experts)) &&
                              can_calibrate_mtp(source);
}

static const char *output_name(const struct job *job, const struct fit_option *option)
{
    struct arena *arena = &job->result->arena;
    const char *source =
        without_closing_slashes(job->result->folder ? job->result->folder : "MODEL", arena);
    if (is_hub_name(source))
        source = last_part(arena_copy(arena, source, strcspn(source, "@")), '/');
    bool is_named = !matches_any(last_part(source, '/'), LIST(".", ".."));

    return arena_printf(arena, "%s-%s", is_named ? source : "../model", option->name);
}

/* On the devices that were asked for, if the option fits only so, or if the cache grows by half.
 * Failing that, on fewer than tensor parallelism needs. */
static struct other_split find_other_split(const struct job *job,
                                           const struct deployment *deployment,
                                           const struct fit_option *option,
                                           struct footprint footprint)
{
    unsigned count = devices_of(job->asked);
    unsigned fewer = option->least_devices ? option->least_devices - 1 : MOST_DEVICES;
    struct parallelism split =
        roomiest_parallelism(deployment, footprint, count, option->fits ? count : MAX(count, fewer),
                             job->result->context);

    if (!split.data)
        return (struct other_split){ 0 };
    struct other_split other = { split, .load = load_of(deployment, footprint, split) };
    bool gains = other.load.cache_tokens * split.data >= option->load.cache_tokens / 2 * 3;
    return gains || !option->fits ? other : (struct other_split){ 0 };
}

/* In whole MiB, or in whole GiB where that loses little, since users will type it. */
static uint64_t size_to_fill(const struct job *job, const struct deployment *deployment,
                             const struct plan *plan)
{
    const struct fit_result *result = job->result;

    if (!plan->options->scheme || plan->policy->is_repack)
        return 0;
    uint64_t size = largest_size(deployment, plan, result->parallelism, result->context);
    size -= size % (size > 100 * GIB ? GIB : MIB);
    if (size <= plan_shard_bytes(plan) || !can_calibrate(job->source, !result->has_weights))
        return 0;
    return size;
}

static void size_option(const struct job *job, struct fit_option *option, const struct plan *plan)
{
    const struct fit_result *result = job->result;
    struct footprint footprint = footprint_of(plan);
    struct deployment own = job->deployment, *deployment = &own;

    /* A format may imply another server. */
    own.target = target_serving(plan->options->target, job->source->config);
    option->server = server_of(&own.target);
    option->is_sized = true;
    option->unsplit_bytes = plan->tensor_bytes;
    option->load = load_of(deployment, footprint, result->parallelism);
    option->max_context = within_longest(&deployment->cache, option->load.cache_tokens);
    option->group_size = plan->policy->group_size;
    option->keeps_codes =
        plan->policy->is_repack && four_bit_keeps_codes(plan->options, job->source);
    option->has_uneven_rows = !can_cut_rows(footprint, result->parallelism);
    option->fits = option->load.cache_tokens >= result->context && !option->has_uneven_rows;
    option->max_size = option->fits ? size_to_fill(job, deployment, plan) : 0;
    option->least_devices =
        least_devices(deployment, footprint, result->parallelism, result->context);
    if (result->parallelism.data == 1)
        option->other = find_other_split(job, deployment, option, footprint);
}

/* By the checks that the command itself would make. */
static int review_option(struct job *job, struct fit_option *option, const struct plan *plan,
                         struct error *err)
{
    struct fit_result *result = job->result;
    struct findings findings = { 0 };
    struct launch launch = { option->output,
                             { job->source->config, plan->options->format, 0 },
                             plan->dtype,
                             result->parallelism,
                             within_longest(&job->deployment.cache, result->context),
                             is_embedding_model(job->source) };

    int status = review_plan(plan, NULL, &findings, &launch.traits.features, err);
    option->obstacle = first_finding(job, &findings, FINDING_PROBLEM);
    option->doubt = first_finding(job, &findings, FINDING_DOUBT);
    if (option->has_uneven_rows && !option->obstacle)
        option->doubt =
            "cannot be split over so many devices: a 4-bit row is cut only between its "
            "groups, or for W4A8 into 16 parts at most; use fewer, or expert parallelism";
    struct target server = target_serving_folder(plan->options->target, launch.traits);
    option->serve_command = launch_command(&server, &launch, &result->arena);
    launch.parallelism = option->other.parallelism;
    if (launch.parallelism.data) {
        option->other.serve_command = launch_command(&server, &launch, &result->arena);
        launch.path = result->folder && !is_hub_name(result->folder) ? result->folder : "MODEL";
        option->other.source_command = launch_command(&server, &launch, &result->arena);
    }
    findings_free(&findings);
    return status;
}

static int work_out_option(struct job *job, struct fit_option *option, struct error *err)
{
    static const struct side_files no_side_files;
    struct plan_inputs inputs = { .source = job->source,
                                  .side = &no_side_files,
                                  .options = &option->options,
                                  .awaits_statistics = true };
    struct error why = { 0 };
    struct plan *plan = plan_make(&inputs, &silent_reporter, &why);

    if (!plan && why.blame == BLAME_INPUT && option->options.scheme) {
        option->obstacle = arena_printf(&job->result->arena, "cannot be made: %s", why.first.cause);
        return 0;
    }
    if (!plan) {
        *err = why;
        return -1;
    }
    size_option(job, option, plan);
    int status = review_option(job, option, plan, err);
    plan_free(plan);
    return status;
}

/* Smaller groups let a row be cut into more parts. */
static int try_smaller_groups(struct job *job, struct fit_option *option, struct error *err)
{
    while (option->has_uneven_rows && scheme_in_groups(option->group_size / 2)) {
        struct fit_option smaller = *option;
        smaller.options.group_size = (unsigned)option->group_size / 2;
        if (work_out_option(job, &smaller, err))
            return -1;
        if (smaller.obstacle)
            break;
        *option = smaller;
    }
    return 0;
}

static int size_options(struct job *job, struct error *err)
{
    static const struct {
        const char *name;
        enum dtype dtype;
    } kinds[OPTION_COUNT] = {
        { "fp32", DTYPE_F32 },  { "bf16", DTYPE_BF16 }, { "fp16", DTYPE_F16 },
        { "w8a8", DTYPE_NONE }, { "w4a8", DTYPE_NONE }, { "w4a16", DTYPE_NONE },
    };

    for (enum fit_option_id id = 0; id < OPTION_COUNT; id++) {
        struct fit_option *option = &job->result->options[id];
        option->name = kinds[id].name;
        option->output = output_name(job, option);
        choose_options(job, option, kinds[id].dtype);
        if (id == OPTION_W4A8 && !job->result->has_experts)
            option->obstacle = "is for routed experts, and this model has none";
        else if (work_out_option(job, option, err) || try_smaller_groups(job, option, err))
            return -1;
    }
    return 0;
}

/* The printed commands put the output beside the source, where the server may refuse it. */
static void warn_of_path(const struct job *job)
{
    const struct server *server = server_of(&job->result->server);
    struct findings findings = { 0 };
    struct target implied = { .is_engine_implied = true };
    struct error none = { 0 };

    if (server->check_folder)
        server->check_folder(job->result->options[OPTION_F16].output, 0, &implied, &findings);
    findings_enforce(&findings, job->reporter, &none);
}

/* By its tensors too: a config may have lost its quantization_config. */
static bool is_stored_as(const struct checkpoint *source, enum dtype dtype)
{
    for (size_t i = 0; i < source->tensors.count; i++)
        if (source->tensors.items[i].scale)
            return false;
    return dtype == checkpoint_dtype(source) && !config_quantization(source->config) &&
           !source->dialect.name;
}

/* A conversion also adds the keys and splits the experts that the server needs. */
static bool loads_as_it_is(const struct job *job)
{
    const struct checkpoint *source = job->source;
    struct findings findings = { 0 };

    unsigned features = check_rules(&(struct folder_view){
        source->config, &source->dialect, &source->shards, &job->result->server, &findings, true });
    bool loads = !findings.of[FINDING_PROBLEM].count && !(features & NEEDS_STAND_IN);
    findings_free(&findings);
    return loads;
}

/* Of two options of one width, one that is in doubt comes second. */
static void prefer_confirmed(const struct fit_result *result, enum fit_option_id pair[2])
{
    enum fit_option_id first = pair[0];

    if (result->options[first].doubt && !result->options[pair[1]].doubt) {
        pair[0] = pair[1];
        pair[1] = first;
    }
}

/* F32 is never the choice: it is no closer to a 16-bit source, and far slower. Where W4A8 runs, it
 * is smaller and faster than W4A16, and what the vendors serve. */
static void choose_best(struct job *job)
{
    struct fit_result *result = job->result;
    bool is_f16 = checkpoint_half_dtype(job->source) == DTYPE_F16;
    enum fit_option_id order[] = { is_f16 ? OPTION_F16 : OPTION_BF16,
                                   is_f16 ? OPTION_BF16 : OPTION_F16, OPTION_W8A8, OPTION_W4A8,
                                   OPTION_W4A16 };

    prefer_confirmed(result, &order[0]);
    if (!job->request->target.device) /* which may well be a GPU */
        prefer_confirmed(result, &order[3]);
    /* With the source's own codes, W4A16 loses nothing. */
    if (result->options[OPTION_W4A16].keeps_codes) {
        order[2] = OPTION_W4A16;
        order[3] = OPTION_W8A8;
        order[4] = OPTION_W4A8;
    }
    for (size_t i = 0; i < COUNT_OF(order) && !result->best; i++)
        if (result->options[order[i]].fits && !result->options[order[i]].obstacle)
            result->best = &result->options[order[i]];
    result->is_best_as_it_is = result->best &&
                               is_stored_as(job->source, result->best->options.dtype) &&
                               loads_as_it_is(job);
}

/* Any two of the count and the sizes give the third. */
static int read_parallelism(const struct fit_request *request, struct parallelism *out,
                            struct error *err)
{
    unsigned count = request->count;

    *out = request->parallelism;
    if (!out->tensor)
        out->tensor = MAX(count / MAX(out->data, 1), 1);
    if (!out->data)
        out->data = MAX(count / out->tensor, 1);
    if (count && count != devices_of(*out))
        return refuse(err,
                      "--count %u is not --tensor-parallel-size times --data-parallel-size; "
                      "give sizes whose product it is",
                      count);
    return 0;
}

/* A count that cannot be used is lowered. A split that the user chose is not changed. */
static int settle_parallelism(struct job *job, struct error *err)
{
    struct parallelism *split = &job->result->parallelism;
    struct uneven uneven = uneven_part(&job->deployment, job->asked);

    *split = job->asked;
    if (split->has_expert_parallel && !job->deployment.experts)
        return refuse(err,
                      "%s: its config has no routed experts; leave out --enable-expert-parallel",
                      job->request->source);
    if (!uneven.what)
        return 0;
    if (job->request->parallelism.tensor || split->data > 1)
        return refuse(err,
                      "%s: %zu %s cannot be dealt to %u devices; choose sizes that divide them",
                      job->request->source, (size_t)uneven.count, uneven.what, uneven.devices);
    while (uneven_part(&job->deployment, *split).what)
        split->tensor--;
    report_warning(job->reporter,
                   "%zu %s cannot be dealt to %u devices, so these figures are for %u",
                   (size_t)uneven.count, uneven.what, uneven.devices, split->tensor);
    return 0;
}

static int check_cache(const struct job *job, struct error *err)
{
    struct target server = job->result->server;
    json_object *config = job->source->config;
    struct folder_traits plain = { config, target_resolve(&server, FORMAT_NONE),
                                   model_features(config, DTYPE_NONE) };
    struct folder_traits cached = plain;
    struct arena *arena = &job->result->arena;

    cached.features |= cache_features(job->request->cache_code);
    const char *problem = target_objection(&server, cached, FINDING_PROBLEM, arena);
    if (problem && !target_objection(&server, plain, FINDING_PROBLEM, arena))
        return refuse(err, "--kv-cache: %s", problem);
    return 0;
}

static int settle_question(struct job *job, struct error *err)
{
    const struct fit_request *request = job->request;
    struct fit_result *result = job->result;

    result->server = request->target;
    target_resolve(&result->server, FORMAT_NONE);
    result->server = target_serving(result->server, job->source->config);
    result->device_memory =
        request->device_memory ? request->device_memory : device_bytes(request->target.device);
    job->deployment.target = result->server;
    job->deployment.device_bytes = result->device_memory;
    result->allowance = allowance_bytes(&job->deployment);
    result->context = request->context ? request->context
                                       : within_longest(&job->deployment.cache, MODEST_CONTEXT);
    return check_cache(job, err) ? -1 : settle_parallelism(job, err);
}

static void warn_of_question(const struct job *job)
{
    const struct fit_result *result = job->result;
    const struct kv_cache *cache = &job->deployment.cache;
    bool is_plain = job->asked.data == 1 && !job->asked.has_expert_parallel;

    target_report_assumption(&job->request->target, job->reporter);
    if (cache->unread_key)
        report_warning(job->reporter,
                       "some layers may cache less than is counted: %s in " CONFIG_NAME
                       " is not taken into account",
                       cache->unread_key);
    if (result->device_memory < GIB)
        report_warning(job->reporter,
                       "--device-memory is only %s: a size needs its unit, as in 24G",
                       size_text(result->device_memory).text);
    if (!is_plain && server_lacks_data_parallel(&result->server))
        report_warning(job->reporter,
                       "%s is not known to have data or expert parallelism on the %s",
                       server_of(&result->server)->title, result->server.device->name);
    if (cache->longest && result->context > cache->longest)
        report_warning(
            job->reporter,
            "--context is over the model's own limit of %zu tokens (max_position_embeddings)",
            (size_t)cache->longest);
}

static void describe_source(const struct job *job)
{
    struct fit_result *result = job->result;

    if (job->has_packed_codes)
        report_note(job->reporter,
                    "these figures are for what requant can write; served in its own packed "
                    "encoding, where the device runs that, the model takes about its stored size");
    result->is_fp8 =
        !job->has_packed_codes &&
        text_is(json_string(config_quantization(job->source->config), "quant_method"), "fp8");
    result->is_quantized = is_int8_source(job->source);
    result->device_has_fp8 = has_fp8(job->request->target, &result->arena);
    result->parameters = checkpoint_parameters(job->source);
    for (size_t i = 0; i < job->source->tensors.count; i++)
        result->has_experts |= experts_prefix(job->source->tensors.items[i].name) > 0;
}

int fit_model(const struct fit_request *request, const struct resources *resources,
              struct fit_result *result, struct error *err)
{
    struct job job = { .request = request, .reporter = resources->reporter, .result = result };

    if (!request->target.device && !request->device_memory)
        return refuse(err, "fit needs --device NAME, such as 910B, or --device-memory SIZE");
    if (read_parallelism(request, &job.asked, err))
        return -1;
    int status = open_source(&job, err);
    if (!status)
        status = settle_question(&job, err);
    if (!status) {
        warn_of_question(&job);
        describe_source(&job);
        status = size_options(&job, err);
    }
    if (!status) {
        warn_of_path(&job);
        choose_best(&job);
    }
    checkpoint_close(job.source);
    return status;
}
