#include "src/job/fit_model.h"

#include <libgen.h>
#include <string.h>

#include "src/fit/footprint.h"
#include "src/model/sketch.h"
#include "src/plan/repack.h"
#include "src/target/mindie.h"

enum { MODEST_CONTEXT = 4096, MOST_DEVICES = 1024 };

struct job {
    const struct fit_request *request;
    struct reporter *reporter;
    struct fit_result *result;
    struct checkpoint *source;
    struct attention_shape shape;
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
    return source->config ? attention_shape_read(&job->shape, source, err) : -1;
}

/* No command could make anything of a 4-bit release. */
static int check_dialect(json_object *config, struct error *err)
{
    struct dialect dialect = { 0 };
    int status = dialect_read(&dialect, NULL, config, err);

    dialect_close(&dialect);
    return status;
}

static int open_source(struct job *job, struct error *err)
{
    struct error why = { 0 };

    if (open_config(job, err))
        return -1;
    struct checkpoint *whole =
        job->result->folder && has_shards(job->source->folder, &job->source->arena)
            ? checkpoint_open(job->request->source, &why)
            : NULL;
    if (whole) {
        checkpoint_close(job->source);
        job->source = whole;
        job->result->has_weights = true;
        return 0;
    }
    if (check_dialect(job->source->config, err))
        return -1;
    if (has_error(&why))
        report_note(job->reporter, "going by " CONFIG_NAME " alone: %.*s",
                    (int)strcspn(why.message, "\n"), why.message);
    if (checkpoint_sketch(job->source, err))
        return refuse(err, "without its weights, only a model that requant can run can be sized; "
                           "download it first");
    return 0;
}

static void ignore_message(struct reporter *reporter, enum report_level level, const char *text)
{
    (void)reporter, (void)level, (void)text;
}

/* Without its remedy, which names another command's flags. */
static const char *first_finding(struct job *job, const struct findings *findings,
                                 enum finding_kind kind)
{
    if (!findings->of[kind].count)
        return NULL;
    const char *text = findings->of[kind].items[0], *remedy = strstr(text, "; use ");
    return arena_copy(&job->result->arena, text, remedy ? (size_t)(remedy - text) : strlen(text));
}

static bool has_fp8(struct target target)
{
    struct findings findings = { 0 };
    enum format format = target_resolve(&target, FORMAT_NONE);

    target_check(&target, format, features_of(DTYPE_F16, SCHEME_FP8), &findings);
    bool is_known = !findings.of[FINDING_PROBLEM].count && !findings.of[FINDING_DOUBT].count;
    findings_free(&findings);
    return target.device && is_known;
}

/* The 310P and the 910A are known only for static W8A8, and some families need it in MindIE. */
static void choose_options(struct job *job, struct fit_option *option, enum dtype dtype)
{
    struct plan_options *options = &option->options;
    struct findings findings = { 0 };

    *options = (struct plan_options){ .dtype = dtype, .target = job->request->target };
    enum format format = target_resolve(&options->target, FORMAT_NONE);
    enum chip chip = chip_of(&options->target);
    if (!dtype) {
        bool is_static = chip == CHIP_310P || chip == CHIP_910A ||
                         (options->target.engine == ENGINE_MINDIE &&
                          mindie_refuses_attention(job->source->config, SCHEME_W8A8));
        options->scheme = is_static ? SCHEME_W8A8_STATIC : SCHEME_W8A8;
        options->method = is_int8_source(job->source) ? METHOD_RTN : METHOD_SMOOTH;
        options->format = format;
    }
    target_check(&options->target, options->format, features_of(dtype, options->scheme), &findings);
    option->obstacle = first_finding(job, &findings, FINDING_PROBLEM);
    option->doubt = first_finding(job, &findings, FINDING_DOUBT);
    findings_free(&findings);
}

/* How many tokens of cache there is room for. */
static uint64_t room_on(const struct job *job, struct footprint footprint, enum dtype dtype,
                        unsigned devices)
{
    uint64_t taken = job->result->allowance + weight_bytes(footprint, &job->shape, devices),
             memory = job->result->device_memory;
    return taken < memory ? (memory - taken) / cache_bytes(&job->shape, dtype, devices) : 0;
}

static void size_option(const struct job *job, struct fit_option *option, const struct plan *plan)
{
    const struct fit_result *result = job->result;
    struct footprint footprint = footprint_of(plan);

    option->unsplit_bytes = plan->tensor_bytes;
    option->weight_bytes = weight_bytes(footprint, &job->shape, result->count);
    option->token_bytes = cache_bytes(&job->shape, plan->dtype, result->count);
    option->cache_tokens = room_on(job, footprint, plan->dtype, result->count);
    option->max_context =
        job->shape.longest ? MIN(option->cache_tokens, job->shape.longest) : option->cache_tokens;
    option->fits = option->cache_tokens >= result->context;
    for (unsigned devices = 1; devices <= MOST_DEVICES && !option->least_devices; devices++)
        if (can_split(&job->shape, devices) &&
            room_on(job, footprint, plan->dtype, devices) >= result->context)
            option->least_devices = devices;
}

static int size_options(struct job *job, struct error *err)
{
    static const struct side_files no_side_files;
    static const struct {
        const char *name;
        enum dtype dtype;
    } kinds[OPTION_COUNT] = {
        { "fp32", DTYPE_F32 }, { "bf16", DTYPE_BF16 }, { "fp16", DTYPE_F16 }, { "w8a8", DTYPE_NONE }
    };

    for (enum fit_option_id id = 0; id < OPTION_COUNT; id++) {
        struct fit_option *option = &job->result->options[id];
        option->name = kinds[id].name;
        choose_options(job, option, kinds[id].dtype);
        struct plan_inputs inputs = { .source = job->source,
                                      .side = &no_side_files,
                                      .options = &option->options,
                                      .awaits_statistics = true };
        struct plan *plan =
            plan_make(&inputs, &(struct reporter){ .message = ignore_message }, err);
        if (!plan)
            return -1;
        size_option(job, option, plan);
        plan_free(plan);
    }
    return 0;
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

/* F32 is never the choice: it is no closer to a 16-bit source, and far slower. */
static void choose_best(struct job *job)
{
    struct fit_result *result = job->result;
    bool is_f16 = checkpoint_half_dtype(job->source) == DTYPE_F16;
    enum fit_option_id order[] = { is_f16 ? OPTION_F16 : OPTION_BF16,
                                   is_f16 ? OPTION_BF16 : OPTION_F16, OPTION_W8A8 };

    /* Of the two 16-bit options, one that is in doubt comes second. */
    if (result->options[order[0]].doubt && !result->options[order[1]].doubt)
        order[0] = order[1];
    for (size_t i = 0; i < COUNT_OF(order) && !result->best; i++)
        if (result->options[order[i]].fits && !result->options[order[i]].obstacle)
            result->best = &result->options[order[i]];
    result->is_best_as_it_is =
        result->best && is_stored_as(job->source, result->best->options.dtype);
}

static void settle_question(struct job *job)
{
    const struct fit_request *request = job->request;
    struct fit_result *result = job->result;
    uint64_t longest = job->shape.longest;

    result->device_memory = request->device_memory
                                ? request->device_memory
                                : (uint64_t)(request->target.device->gib * (double)GIB);
    result->allowance = result->device_memory / 100 * RESERVED_PERCENT + RUNTIME_GIB * GIB;
    result->context = request->context ? request->context
                      : longest        ? MIN(longest, MODEST_CONTEXT)
                                       : MODEST_CONTEXT;
    for (result->count = MAX(request->count, 1); !can_split(&job->shape, result->count);)
        result->count--;
    if (result->device_memory < GIB)
        report_warning(job->reporter,
                       "--device-memory is only %s: a size needs its unit, as in 24G",
                       size_text(result->device_memory).text);
    if (result->count < request->count)
        report_warning(job->reporter,
                       "%zu heads and %zu key heads cannot be dealt to %u devices, so these "
                       "figures are for %u",
                       (size_t)job->shape.heads, (size_t)job->shape.kv_heads, request->count,
                       result->count);
    if (longest && result->context > longest)
        report_warning(
            job->reporter,
            "--context is over the model's own limit of %zu tokens (max_position_embeddings)",
            (size_t)longest);
    result->is_fp8 =
        text_is(json_string(config_quantization(job->source->config), "quant_method"), "fp8");
    result->device_has_fp8 = has_fp8(request->target);
    for (size_t i = 0; i < job->source->tensors.count; i++) {
        result->parameters += shape_elements(job->source->tensors.items[i].shape);
        result->has_experts |= experts_prefix(job->source->tensors.items[i].name) > 0;
    }
}

int fit_model(const struct fit_request *request, const struct resources *resources,
              struct fit_result *result, struct error *err)
{
    struct job job = { .request = request, .reporter = resources->reporter, .result = result };

    if (!request->target.device && !request->device_memory)
        return refuse(err, "fit needs --device NAME, such as 910B, or --device-memory SIZE");
    int status = open_source(&job, err);
    if (!status) {
        settle_question(&job);
        status = size_options(&job, err);
    }
    if (!status)
        choose_best(&job);
    checkpoint_close(job.source);
    return status;
}
