#include "src/model/settings.h"

#include <math.h>

#include "formats/config.h"

static double usual_for(const struct settings *settings, const char *key, double otherwise)
{
    for (const struct usual_value *usual = settings->usual; usual && usual->key; usual++)
        if (text_is(key, usual->key))
            return usual->value;
    return otherwise;
}

uint64_t read_size(const struct settings *settings, const char *key, uint64_t otherwise,
                   int64_t most)
{
    otherwise = (uint64_t)usual_for(settings, key, (double)otherwise);
    int64_t value = json_member(settings->config, key) ? json_integer(settings->config, key, 0)
                                                       : (int64_t)otherwise;

    if (value >= 1 && value <= most)
        return value;
    if (!otherwise && !json_object_object_get_ex(settings->config, key, NULL))
        settings->err->is_unsupported = true;
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": %s must be a whole number from 1 to %d; correct it",
              settings->folder, key, (int)most);
    return 1;
}

/* A number in quotes would otherwise be taken for an absent one. */
double read_real(const struct settings *settings, json_object *object, const char *key,
                 double otherwise, double above)
{
    otherwise = usual_for(settings, key, otherwise);
    double value = json_member(object, key) ? json_number(object, key, NAN) : otherwise;

    if (isfinite(value) && value > above)
        return value;
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": %s must be a number above %g; correct it", settings->folder, key,
              above);
    return otherwise;
}

static double read_number(const struct settings *settings, json_object *object, const char *key,
                          double otherwise)
{
    if (json_member(object, key) && !isfinite(json_number(object, key, NAN)))
        bad_setting(settings, key, "a number");
    return json_number(object, key, otherwise);
}

int64_t read_integer(const struct settings *settings, const char *key, int64_t otherwise)
{
    json_object *value = json_member(settings->config, key);

    if (value && !json_object_is_type(value, json_type_int))
        bad_setting(settings, key, "a whole number");
    return json_integer(settings->config, key,
                        (int64_t)usual_for(settings, key, (double)otherwise));
}

/* Python takes 0 and 1 as well. */
bool read_flag(const struct settings *settings, json_object *object, const char *key,
               bool otherwise)
{
    json_object *value = json_member(object, key);

    if (json_object_is_type(value, json_type_boolean) || json_object_is_type(value, json_type_int))
        return json_object_get_boolean(value);
    if (value)
        bad_setting(settings, key, "true or false");
    return usual_for(settings, key, otherwise) != 0;
}

json_object *read_list(const struct settings *settings, const char *key)
{
    json_object *value = json_member(settings->config, key);

    if (value && !json_object_is_type(value, json_type_array))
        bad_setting(settings, key, "a list");
    return value;
}

void bad_setting(const struct settings *settings, const char *key, const char *demand)
{
    error_add(settings->err, BLAME_INPUT, "%s/" CONFIG_NAME ": %s must be %s; correct it",
              settings->folder, key, demand);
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

static void read_yarn(struct rope *rope, const struct settings *settings, json_object *scaling)
{
    double own = read_number(settings, scaling, "mscale", 0);
    double all = read_number(settings, scaling, "mscale_all_dim", 0);
    double amplitude = own && all
                           ? yarn_amplitude(rope->factor, own) / yarn_amplitude(rope->factor, all)
                           : yarn_amplitude(rope->factor, 1);

    rope->scaling = ROPE_YARN;
    rope->fast_turns = read_number(settings, scaling, "beta_fast", 32);
    rope->slow_turns = read_number(settings, scaling, "beta_slow", 1);
    rope->rounds_ramp = read_flag(settings, scaling, "truncate", true);
    rope->amplitude = read_number(settings, scaling, "attention_factor", amplitude);
}

static void read_pair_factors(float *factors, const struct settings *settings, json_object *scaling,
                              const char *key)
{
    json_object *list = json_member(scaling, key);
    bool is_sound = json_length(list) > 0;

    for (size_t i = 0; i < MIN(json_length(list), (size_t)MAX_LONGROPE_PAIRS); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        factors[i] = (float)json_object_get_double(item);
        is_sound &= (json_object_is_type(item, json_type_double) ||
                     json_object_is_type(item, json_type_int)) &&
                    isfinite(factors[i]) && factors[i] > 0;
    }
    if (!is_sound)
        bad_setting(settings, key, "a list of numbers above 0, for longrope");
}

/* As in transformers, an original length outside `scaling` wins over one inside it. */
static void read_longrope(struct rope *rope, const struct settings *settings, json_object *scaling)
{
    json_object *config = settings->config;

    rope->scaling = ROPE_LONG;
    rope->original_length =
        read_real(settings, config, "original_max_position_embeddings", rope->original_length, 1);
    read_pair_factors(rope->short_factors, settings, scaling, "short_factor");
    read_pair_factors(rope->long_factors, settings, scaling, "long_factor");
    if (!json_member(scaling, "factor"))
        rope->factor =
            read_real(settings, config, "max_position_embeddings", 0, 0) / rope->original_length;

    double usual = rope->factor > 1 ? sqrt(1 + log(rope->factor) / log(rope->original_length)) : 1;
    rope->amplitude = read_number(settings, scaling, "attention_factor", usual);
}

static json_object *of_full_layers(json_object *config)
{
    json_object *all = json_member(config, "rope_parameters");

    return json_member(all, json_member(all, "compress") ? "compress" : "full_attention");
}

/* transformers 5 keeps all of these under rope_parameters, in some families by the type of layer.
 */
static json_object *scaling_of(json_object *config)
{
    json_object *scaling = json_member(config, "rope_scaling");

    if (scaling)
        return scaling;
    return of_full_layers(config) ? of_full_layers(config) : json_member(config, "rope_parameters");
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
        read_yarn(rope, settings, scaling);
    } else if (text_is(type, "longrope")) {
        read_longrope(rope, settings, scaling);
    } else if (text_is(type, "llama3")) {
        rope->scaling = ROPE_LLAMA3;
        rope->slow_turns = read_number(settings, scaling, "low_freq_factor", 1);
        rope->fast_turns = read_number(settings, scaling, "high_freq_factor", 4);
    } else if (text_is(type, "linear")) {
        rope->scaling = ROPE_LINEAR;
    } else if (text_is(type, "proportional") && scaling == of_full_layers(config)) {
        double share = read_real(settings, scaling, "partial_rotary_factor", 1, 0);
        rope->scaling = ROPE_LINEAR;
        rope->still_pairs = rope->width / 2 - (size_t)(fmin(share, 1) * (double)rope->width / 2);
    }
    return rope->scaling == ROPE_PLAIN
               ? 1
               : yarn_amplitude(rope->factor, json_number(scaling, "mscale_all_dim", 0));
}

void read_local_rope(struct rope *rope, const struct settings *settings)
{
    json_object *config = settings->config;
    json_object *own = json_member(json_member(config, "rope_parameters"), "sliding_attention");
    double stated = read_real(settings, config, "rope_local_base_freq", 10000, 1);

    rope->theta = read_real(settings, own, "rope_theta", stated, 1);
    rope->factor = 1;
    rope->amplitude = 1;
    if (type_of(own) && !text_is(type_of(own), "default"))
        not_implemented(settings, "RoPE type in sliding layers", type_of(own));
}

void read_pooled_ropes(struct rope *rope, struct rope *local, const struct settings *settings)
{
    json_object *config = settings->config;
    json_object *own = json_member(json_member(config, "rope_parameters"), "main");
    double plain = read_real(settings, config, "rope_theta", 10000, 1);
    double pooled = read_real(settings, config, "compress_rope_theta", 160000, 1);

    *local = (struct rope){ .width = rope->width,
                            .is_interleaved = rope->is_interleaved,
                            .theta = read_real(settings, own, "rope_theta", plain, 1),
                            .factor = 1,
                            .amplitude = 1 };
    rope->theta = read_real(settings, of_full_layers(config), "rope_theta", pooled, 1);
    rope->amplitude = read_number(settings, scaling_of(config), "attention_factor", 1);
}

void check_rope_implemented(const struct rope *rope, const struct settings *settings)
{
    json_object *scaling = scaling_of(settings->config);
    const char *type = type_of(scaling);
    size_t pairs = rope->width / 2;

    /* Dynamic scaling is plain within the context. */
    if (rope->scaling == ROPE_PLAIN && type && !matches_any(type, LIST("default", "dynamic")))
        not_implemented(settings, "RoPE type", type);
    if (rope->width % 2)
        not_implemented(settings, "head_dim", "odd");
    if (rope->scaling != ROPE_LONG)
        return;
    if (pairs > MAX_LONGROPE_PAIRS)
        not_implemented(settings, "head_dim", "over 512, with longrope,");
    if (json_length(json_member(scaling, "short_factor")) != pairs ||
        json_length(json_member(scaling, "long_factor")) != pairs)
        not_implemented(settings, "short_factor or long_factor", "not half as long as a head");
}

const char *first_key(const struct settings *settings, const char *const *spellings)
{
    for (const char *const *key = spellings; *key; key++)
        if (json_member(settings->config, *key))
            return *key;
    return spellings[0];
}
