/* The table of servers, and which of them a device or a format implies. */
#include "src/model/roles.h"
#include "src/target/target.h"

const struct server *const servers[ENGINE_COUNT] = {
    [ENGINE_NONE] = &any_server,      [ENGINE_VLLM] = &vllm_server,
    [ENGINE_SGLANG] = &sglang_server, [ENGINE_VLLM_ASCEND] = &vllm_ascend_server,
    [ENGINE_MINDIE] = &mindie_server,
};

static enum engine implied_engine(const struct target *target, enum format format)
{
    if (target->device && !has_chip(target, ASCEND_CHIPS))
        return ENGINE_VLLM;
    return format == FORMAT_COMPRESSED_TENSORS ? ENGINE_VLLM_ASCEND : ENGINE_MINDIE;
}

enum format target_resolve(struct target *target, enum format format)
{
    bool is_ascend = has_chip(target, ASCEND_CHIPS);

    /* On Ascend, "vLLM" is vLLM with that plug-in. */
    if (is_ascend && target->engine == ENGINE_VLLM)
        target->engine = ENGINE_VLLM_ASCEND;
    if (!target->engine && (target->device || is_ascend_format(format))) {
        target->is_engine_implied = true;
        target->engine = implied_engine(target, format);
    }
    if (format)
        return format;
    return is_ascend ? FORMAT_ASCEND : server_of(target)->format;
}

bool server_lacks_family(const struct target *target, json_object *config)
{
    const char *const *families = server_of(target)->families;

    return families && config_model_type(config) && !config_is_family(config, families);
}

/* On Ascend, only MindIE has W4A16 in the Ascend format, and only for dense models. */
enum format target_format_for(struct target target, const struct scheme *scheme,
                              json_object *config)
{
    if (!has_groups(scheme))
        return FORMAT_NONE;
    target_resolve(&target, FORMAT_NONE);
    bool suits_mindie = !target.is_engine_implied ||
                        !(config_experts(config) || server_lacks_family(&target, config));
    return target.engine == ENGINE_MINDIE && suits_mindie ? FORMAT_NONE : FORMAT_COMPRESSED_TENSORS;
}

/* The 910A has only one server. */
struct target target_stand_in(struct target target)
{
    if (target.is_engine_implied && chip_of(&target) != CHIP_910A && server_of(&target)->stand_in)
        target.engine = server_of(&target)->stand_in;
    return target;
}

struct target target_serving(struct target target, json_object *config)
{
    return server_lacks_family(&target, config) ? target_stand_in(target) : target;
}

struct target target_serving_folder(struct target target, struct folder_traits traits)
{
    return traits.features & NEEDS_STAND_IN ? target_stand_in(target)
                                            : target_serving(target, traits.config);
}

bool server_needs_split_experts(const struct target *target, json_object *config)
{
    return server_of(target)->needs_split_experts && server_of(target)->needs_split_experts(config);
}

bool server_needs_static(const struct target *target, json_object *config, const char *linear)
{
    return server_of(target)->needs_static && server_of(target)->needs_static(config, linear);
}

bool server_forces_f16(const struct target *target, json_object *config)
{
    const char *const *families = server_of(target)->f16_families;

    return families && config_is_family(config, families);
}

bool server_halves_cache(const struct target *target)
{
    return has_chip(target, server_of(target)->half_cache_chips);
}

bool server_lacks_data_parallel(const struct target *target)
{
    return has_chip(target, server_of(target)->tensor_parallel_chips);
}

void scheme_use_add(struct scheme_use *use, const struct scheme *scheme, const char *linear,
                    json_object *config)
{
    if (!scheme)
        return;
    if (experts_prefix(linear) && !is_mtp(linear, config))
        use->in_experts |= BIT(scheme_number(scheme));
    if (is_w4a8(scheme))
        scheme = DEFAULT_SCHEME;
    if (is_attention(linear))
        use->in_attention |= BIT(scheme_number(scheme));
    else
        use->elsewhere |= BIT(scheme_number(scheme));
    use->in_mtp_layer |= starts_with(linear, "model.layers.") && is_mtp(linear, config);
}

const struct scheme *first_scheme_in(unsigned set)
{
    return set ? &schemes[__builtin_ctz(set) - 1] : NULL;
}

const struct scheme *main_scheme(struct scheme_use use)
{
    return first_scheme_in(use.elsewhere ? use.elsewhere : use.in_attention);
}

void servers_state_schemes(json_object *config, enum dtype dtype, struct scheme_use use)
{
    for (enum engine engine = 0; engine < ENGINE_COUNT; engine++)
        if (servers[engine]->state_schemes)
            servers[engine]->state_schemes(config, dtype, use);
}

bool needs_remote_code(json_object *config)
{
    return json_member(config, "auto_map") || config_is_family(config, LIST("kimi*"));
}

const char *launch_command(const struct target *target, const struct launch *launch,
                           struct arena *arena)
{
    struct launch quoted = *launch;
    struct text_stream stream;

    quoted.path = shell_quoted(launch->path, arena);
    server_of(target)->print_command(text_stream_open(&stream), target, &quoted);
    return text_stream_close(&stream, arena);
}
