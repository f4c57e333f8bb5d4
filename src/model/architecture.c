#include "src/model/architecture.h"

#include <math.h>

#include "base/report.h"

enum { MAX_WIDTH = 1 << 19, MAX_VOCABULARY = 1 << 24, MAX_DEPTH = 4096 };

enum windowing { WINDOW_NEVER, WINDOW_IF_SET, WINDOW_IF_SWITCHED_ON };

/* A family selects among shared parts. Biases need no entry: a layer has one if the files do. */
static const struct family {
    const char *model_type;
    bool has_head_norms;
    enum windowing windowing;
    uint64_t head_width; /* if the config has none; 0 for hidden / heads */
} families[] = {
    { "llama", .windowing = WINDOW_NEVER },
    { "mistral", .windowing = WINDOW_IF_SET },
    { "qwen2", .windowing = WINDOW_IF_SWITCHED_ON },
    { "qwen3", .has_head_norms = true, .windowing = WINDOW_IF_SWITCHED_ON, .head_width = 128 },
};

/* Reading goes on after a bad value, so that one message lists them all. */
struct settings {
    json_object *config;
    const char *folder;
    struct error *err;
};

/* `otherwise` is 0 for a key that must be there. */
static uint64_t read_size(const struct settings *settings, const char *key, uint64_t otherwise,
                          int64_t most)
{
    int64_t value = json_member(settings->config, key) ? json_integer(settings->config, key, 0)
                                                       : (int64_t)otherwise;

    if (value >= 1 && value <= most)
        return value;
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": %s must be a whole number from 1 to %d; correct it",
              settings->folder, key, (int)most);
    return 1;
}

/* A number in quotes would otherwise be taken for an absent one. */
static double read_number(const struct settings *settings, json_object *object, const char *key,
                          double otherwise, double above)
{
    double value = json_member(object, key) ? json_number(object, key, NAN) : otherwise;

    if (isfinite(value) && value > above)
        return value;
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": %s must be a number above %g; correct it", settings->folder, key,
              above);
    return otherwise;
}

static void not_implemented(const struct settings *settings, const char *key, const char *value)
{
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": running a model whose %s is %s is not implemented",
              settings->folder, key, value);
}

static double yarn_amplitude(double factor, double strength)
{
    return factor > 1 ? 1 + 0.1 * strength * log(factor) : 1;
}

static void read_yarn(struct rope *rope, json_object *scaling)
{
    double own = json_number(scaling, "mscale", 0), all = json_number(scaling, "mscale_all_dim", 0);
    double amplitude = own && all
                           ? yarn_amplitude(rope->factor, own) / yarn_amplitude(rope->factor, all)
                           : yarn_amplitude(rope->factor, 1);

    rope->scaling = ROPE_YARN;
    rope->fast_turns = json_number(scaling, "beta_fast", 32);
    rope->slow_turns = json_number(scaling, "beta_slow", 1);
    rope->rounds_ramp = json_flag(scaling, "truncate", true);
    rope->amplitude = json_number(scaling, "attention_factor", amplitude);
}

/* transformers 5 keeps all of these under rope_parameters. */
static void read_rope(struct rope *rope, const struct settings *settings)
{
    json_object *config = settings->config, *scaling = json_member(config, "rope_scaling");

    scaling = scaling ? scaling : json_member(config, "rope_parameters");
    const char *type =
        json_string(scaling, json_member(scaling, "rope_type") ? "rope_type" : "type");
    rope->theta = read_number(settings, json_member(scaling, "rope_theta") ? scaling : config,
                              "rope_theta", 10000, 1);
    rope->factor = read_number(settings, scaling, "factor", 1, 0);
    rope->original_length =
        read_number(settings, scaling, "original_max_position_embeddings",
                    read_number(settings, config, "max_position_embeddings", 2048, 0), 0);
    rope->amplitude = 1;

    if (text_is(type, "yarn")) {
        read_yarn(rope, scaling);
    } else if (text_is(type, "llama3")) {
        rope->scaling = ROPE_LLAMA3;
        rope->slow_turns = json_number(scaling, "low_freq_factor", 1);
        rope->fast_turns = json_number(scaling, "high_freq_factor", 4);
    } else if (text_is(type, "linear")) {
        rope->scaling = ROPE_LINEAR;
    } else if (type && !text_is(type, "default") && !text_is(type, "dynamic")) {
        not_implemented(settings, "RoPE type", type); /* dynamic is plain within the context */
    }
    if (rope->width % 2 && !has_error(settings->err))
        not_implemented(settings, "head_dim", "odd");
}

static void read_window(struct architecture *architecture, const struct family *family,
                        json_object *config)
{
    bool is_switched = family->windowing == WINDOW_IF_SWITCHED_ON;
    int64_t unset = json_object_object_get_ex(config, "sliding_window", NULL) ? 0 : 4096;

    if (family->windowing == WINDOW_NEVER ||
        (is_switched && !json_flag(config, "use_sliding_window", false)))
        return;
    architecture->window = MAX(json_integer(config, "sliding_window", unset), 0);
    if (is_switched) {
        architecture->first_windowed = json_integer(config, "max_window_layers", 28);
        architecture->layer_types = json_member(config, "layer_types");
    }
}

static void read_attention(struct architecture *out, const struct family *family,
                           const struct settings *settings)
{
    out->heads = read_size(settings, "num_attention_heads", 0, MAX_WIDTH);
    out->kv_heads = read_size(settings, "num_key_value_heads", out->heads, (int64_t)out->heads);
    out->head_width = read_size(
        settings, "head_dim",
        family->head_width ? family->head_width : MAX(out->hidden / out->heads, 1), MAX_WIDTH);
    out->value_width = out->rope.width = out->head_width;
    out->attention_scale = 1 / sqrt((double)out->head_width);
    out->has_head_norms = family->has_head_norms;
    if (out->heads % out->kv_heads)
        not_implemented(settings, "num_key_value_heads", "no divisor of the heads");
    read_rope(&out->rope, settings);
    read_window(out, family, settings->config);
}

static const struct family *find_family(const struct checkpoint *checkpoint, struct error *err)
{
    const char *model_type = json_string(checkpoint->config, "model_type");
    char known[256] = "";

    for (size_t i = 0, used = 0; i < COUNT_OF(families); i++) {
        if (text_is(model_type, families[i].model_type))
            return &families[i];
        used += snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                         families[i].model_type);
    }
    if (model_type)
        error_add(err, BLAME_INPUT, "%s: model_type %s is not a family that requant can run (%s)",
                  checkpoint->path, model_type, known);
    else
        error_add(err, BLAME_INPUT,
                  "%s: no " CONFIG_NAME " gives its model_type, so it cannot be run",
                  checkpoint->path);
    return NULL;
}

int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err)
{
    const struct family *family = find_family(checkpoint, err);
    struct settings settings = { checkpoint->config, checkpoint->folder, err };
    const char *activation = json_string(checkpoint->config, "hidden_act");

    if (!family)
        return -1;
    *architecture = (struct architecture){
        .model_type = family->model_type,
        .epsilon = read_number(&settings, checkpoint->config, "rms_norm_eps", 1e-6, 0),
        .is_tied = config_ties_embeddings(checkpoint->config),
    };
    architecture->vocabulary = read_size(&settings, "vocab_size", 0, MAX_VOCABULARY);
    architecture->hidden = read_size(&settings, "hidden_size", 0, MAX_WIDTH);
    architecture->intermediate = read_size(&settings, "intermediate_size", 0, MAX_WIDTH);
    architecture->depth = read_size(&settings, "num_hidden_layers", 0, MAX_DEPTH);
    read_attention(architecture, family, &settings);
    if (activation && !text_is(activation, "silu") && !text_is(activation, "swish"))
        not_implemented(&settings, "hidden_act", activation);
    return has_error(err) ? -1 : 0;
}

uint64_t attention_window(const struct architecture *architecture, size_t layer)
{
    json_object *types = architecture->layer_types;
    bool slides =
        layer < json_length(types)
            ? text_is(json_text(json_object_array_get_idx(types, layer)), "sliding_attention")
            : layer >= architecture->first_windowed;
    return slides ? architecture->window : 0;
}
