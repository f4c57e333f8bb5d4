#include "src/model/settings.h"

#include <math.h>

#include "formats/config.h"

uint64_t read_size(const struct settings *settings, const char *key, uint64_t otherwise,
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
double read_real(const struct settings *settings, json_object *object, const char *key,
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

void not_implemented(const struct settings *settings, const char *key, const char *value)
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
static json_object *scaling_of(json_object *config)
{
    json_object *scaling = json_member(config, "rope_scaling");
    return scaling ? scaling : json_member(config, "rope_parameters");
}

static const char *type_of(json_object *scaling)
{
    return json_string(scaling, json_member(scaling, "rope_type") ? "rope_type" : "type");
}

/* Qwen's users add YaRN by hand, and leave max_position_embeddings as it was. */
uint64_t longest_context(json_object *config)
{
    json_object *scaling = scaling_of(config);
    double stated = json_number(config, "max_position_embeddings", 0);
    double scaled = json_number(scaling, "original_max_position_embeddings", 0) *
                    json_number(scaling, "factor", 1);

    return (uint64_t)fmin(fmax(fmax(stated, text_is(type_of(scaling), "yarn") ? scaled : 0), 0),
                          UINT32_MAX);
}

double read_rope(struct rope *rope, const struct settings *settings, double usual_theta)
{
    json_object *config = settings->config, *scaling = scaling_of(config);
    const char *type = type_of(scaling);

    rope->theta = read_real(settings, json_member(scaling, "rope_theta") ? scaling : config,
                            "rope_theta", usual_theta, 1);
    rope->factor = read_real(settings, scaling, "factor", 1, 0);
    rope->original_length =
        read_real(settings, scaling, "original_max_position_embeddings",
                  read_real(settings, config, "max_position_embeddings", 2048, 0), 0);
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
    return rope->scaling == ROPE_PLAIN
               ? 1
               : yarn_amplitude(rope->factor, json_number(scaling, "mscale_all_dim", 0));
}

const char *first_key(const struct settings *settings, const char *const *spellings)
{
    for (const char *const *key = spellings; *key; key++)
        if (json_member(settings->config, *key))
            return *key;
    return spellings[0];
}
