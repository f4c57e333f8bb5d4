#include "src/model/architecture.h"

#include <math.h>

#include "src/model/settings.h"

enum { MAX_VOCABULARY = 1 << 24 };

static void refuse_family(const struct checkpoint *checkpoint, const char *model_type,
                          struct error *err)
{
    struct arena arena = { 0 };
    struct text_stream known;

    text_stream_open(&known);
    for (size_t i = 0; families[i].model_type; i++)
        fprintf(known.file, "%s%s", i ? ", " : "", families[i].model_type);
    error_add(err, BLAME_INPUT, "%s: model_type %s is not a family that requant can run (%s)",
              checkpoint->path, model_type, text_stream_close(&known, &arena));
    arena_free(&arena);
}

static const struct family *find_family(const struct checkpoint *checkpoint, struct error *err)
{
    const char *model_type = config_model_type(checkpoint->config);
    const struct family *family = family_named(model_type);

    if (family)
        return family;
    err->is_unsupported = true;
    if (model_type)
        refuse_family(checkpoint, model_type, err);
    else
        error_add(err, BLAME_INPUT,
                  "%s: no " CONFIG_NAME " gives its model_type, so it cannot be run",
                  checkpoint->path);
    return NULL;
}

int architecture_read_shapes(struct architecture *architecture, const struct checkpoint *checkpoint,
                             struct error *err)
{
    const struct family *family = find_family(checkpoint, err);
    json_object *config = checkpoint->config;
    struct settings settings = { config, checkpoint->folder, err };

    *architecture = (struct architecture){ .family = family };
    if (!family)
        return -1;
    architecture->is_tied =
        read_flag(&settings, config, "tie_word_embeddings", config_ties_embeddings(config));
    architecture->vocabulary = read_size(&settings, "vocab_size", 0, MAX_VOCABULARY);
    architecture->hidden = read_size(&settings, "hidden_size", 0, MAX_WIDTH);
    architecture->intermediate = read_size(&settings, "intermediate_size", 0, MAX_WIDTH);
    architecture->depth = read_size(&settings, "num_hidden_layers", 0, MAX_DEPTH);
    architecture->heads = read_size(&settings, "num_attention_heads", 0, MAX_WIDTH);
    family->attention->read(architecture, &settings);
    if (family->mixture)
        mixture_block.read(architecture, &settings);
    return has_error(err) ? -1 : 0;
}

static void read_window(struct architecture *architecture, const struct windowing *windowing,
                        const struct settings *settings)
{
    json_object *config = settings->config;
    bool is_stated = json_object_object_get_ex(config, "sliding_window", NULL); /* null too */

    if (windowing->has_switch && !read_flag(settings, config, "use_sliding_window", false))
        return;
    int64_t window = read_integer(settings, "sliding_window", 0);
    architecture->window = is_stated ? (uint64_t)MAX(window, 0) : windowing->usual_size;
    if (windowing->layers != WINDOW_ALL)
        architecture->window_limit = read_integer(settings, "max_window_layers", 28);
    if (windowing->has_layer_types)
        architecture->layer_types = read_list(settings, "layer_types");
}

int architecture_read_arithmetic(struct architecture *out, const struct checkpoint *checkpoint,
                                 struct error *err)
{
    const struct family *family = out->family;
    struct settings settings = { checkpoint->config, checkpoint->folder, err };

    out->epsilon = read_real(&settings, settings.config, "rms_norm_eps",
                             family->epsilon ? family->epsilon : 1e-6, 0);
    out->rope.is_interleaved =
        family->is_interleaved && read_flag(&settings, settings.config, "rope_interleave", true);

    double boost = read_rope(&out->rope, &settings, family->theta ? family->theta : 10000);
    out->attention_scale = (out->kv_rank ? boost * boost : 1) / sqrt((double)out->head_width);
    if (family->windowing)
        read_window(out, family->windowing, &settings);
    return has_error(err) ? -1 : 0;
}

static void check_implemented(const struct architecture *architecture,
                              const struct settings *settings)
{
    const char *activation = json_string(settings->config, "hidden_act");

    if (activation && !text_is(activation, "silu") && !text_is(activation, "swish"))
        not_implemented(settings, "hidden_act", activation);
    if (!read_flag(settings, settings->config, "is_causal", true))
        not_implemented(settings, "is_causal", "false");
    check_rope_implemented(&architecture->rope, settings);
    for (size_t i = 0; i < json_length(architecture->layer_types); i++) {
        json_object *type = json_object_array_get_idx(architecture->layer_types, i);
        if (!text_is(json_text(type), "full_attention") &&
            !text_is(json_text(type), "sliding_attention")) {
            not_implemented(settings, "entry in layer_types", json_compact(type));
            return;
        }
    }
}

int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err)
{
    if (architecture_read_shapes(architecture, checkpoint, err) ||
        architecture_read_arithmetic(architecture, checkpoint, err))
        return -1;
    check_implemented(architecture,
                      &(struct settings){ checkpoint->config, checkpoint->folder, err });
    return has_error(err) ? -1 : 0;
}

static bool has_window(const struct architecture *architecture, size_t layer)
{
    json_object *types = architecture->layer_types;

    if (!architecture->window)
        return false;
    if (layer < json_length(types))
        return text_is(json_text(json_object_array_get_idx(types, layer)), "sliding_attention");
    if (architecture->family->windowing->layers == WINDOW_EVEN_BELOW_LIMIT)
        return layer % 2 == 0 && layer < architecture->window_limit;
    return layer >= architecture->window_limit;
}

static bool is_sparse_layer(const struct architecture *architecture, size_t layer)
{
    for (size_t i = 0; i < json_length(architecture->dense_layers); i++)
        if (json_object_get_int64(json_object_array_get_idx(architecture->dense_layers, i)) ==
            (int64_t)layer)
            return false;
    return architecture->routing.experts && layer >= architecture->first_sparse &&
           layer <= architecture->last_sparse && (layer + 1) % architecture->sparse_step == 0;
}

struct layer_layout layer_layout_of(const struct architecture *architecture, size_t layer)
{
    return (struct layer_layout){ {
        [ATTENTION_SUBLAYER] = { "self_attn", "input_layernorm", architecture->family->attention,
                                 has_window(architecture, layer) ? architecture->window : 0 },
        [MLP_SUBLAYER] = { "mlp", "post_attention_layernorm",
                           is_sparse_layer(architecture, layer) ? &mixture_block : &mlp_block, 0 },
    } };
}
