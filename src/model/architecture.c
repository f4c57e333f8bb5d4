#include "src/model/architecture.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/model/settings.h"

enum { MAX_VOCABULARY = 1 << 24 };

static void refuse_family(const struct checkpoint *checkpoint, const char *model_type,
                          struct error *err)
{
    struct arena arena = { 0 };
    struct text_stream known;

    text_stream_open(&known);
    for (size_t i = 0; families[i].model_type; i++)
        if (!families[i].is_not_run)
            fprintf(known.file, "%s%s", i ? ", " : "", families[i].model_type);
    error_add(err, BLAME_INPUT, "%s: model_type %s is not a family that requant can run (%s)",
              checkpoint->path, model_type, text_stream_close(&known, &arena));
    arena_free(&arena);
}

static const struct family *find_family(const struct checkpoint *checkpoint, struct error *err)
{
    const char *model_type = config_model_type(checkpoint->config);
    const struct family *family = family_of(checkpoint->config);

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

struct settings settings_of(const struct checkpoint *checkpoint, struct error *err)
{
    json_object *config = checkpoint->config;
    const struct family *family = family_of(config);

    return (struct settings){ multimodal_of(config) ? config_of_text_model(config) : config,
                              checkpoint->folder, err, family ? family->usual : NULL };
}

/* ---- The layers ---- */

static const char *local_type_of(const struct windowing *windowing)
{
    return windowing->is_linear ? "linear_attention" : "sliding_attention";
}

static const char *entry_of(json_object *list, size_t layer)
{
    return json_text(json_object_array_get_idx(list, layer));
}

bool is_local_layer(const struct architecture *architecture, size_t layer)
{
    const struct windowing *windowing = architecture->family->windowing;

    if (!windowing || (windowing->ends_full && layer + 1 == architecture->depth))
        return false;
    if (layer < json_length(architecture->layer_types))
        return text_is(entry_of(architecture->layer_types, layer), local_type_of(windowing));
    if (windowing->layers == LOCAL_PERIODIC)
        return (layer + 1) % architecture->period != 0;
    if (windowing->layers == LOCAL_EVEN_BELOW_LIMIT)
        return layer % 2 == 0 && layer < architecture->window_limit;
    return layer >= architecture->window_limit;
}

/* `layers` is a list of numbers, or a string that has commas between them. */
static bool lists_layer(json_object *layers, size_t layer)
{
    for (size_t i = 0; i < json_length(layers); i++)
        if (json_object_get_int64(json_element(layers, i)) == (int64_t)layer)
            return true;
    for (const char *at = json_text(layers); at && *at; at += strcspn(at, ", ")) {
        at += strspn(at, ", ");
        if (*at && strtoull(at, NULL, 10) == layer)
            return true;
    }
    return false;
}

static bool is_sparse_layer(const struct architecture *architecture, size_t layer)
{
    enum mtp_layout mtp = architecture->family->release.mtp;

    if (layer >= architecture->depth)
        return architecture->routing.experts && mtp != MTP_ERNIE && mtp != MTP_STEP;
    if (layer < json_length(architecture->mlp_types))
        return text_is(entry_of(architecture->mlp_types, layer), "sparse");
    if (architecture->sparse_layers)
        return lists_layer(architecture->sparse_layers, layer);
    if (lists_layer(architecture->dense_layers, layer))
        return false;
    return architecture->routing.experts && layer >= architecture->first_sparse &&
           layer <= architecture->last_sparse && (layer + 1) % architecture->sparse_step == 0;
}

static const struct block_kind *mixture_kind_of(const struct family *family)
{
    return family->mixture->block ? family->mixture->block : &mixture_block;
}

static struct sublayer_layout sublayer_with(const struct architecture *architecture, size_t layer,
                                            const struct block_kind *kind, const char *usual_name)
{
    if (kind->for_layer)
        kind = kind->for_layer(architecture, layer);
    return (struct sublayer_layout){ kind->name ? kind->name : usual_name, .block = kind };
}

static struct sublayer_layout attention_of(const struct architecture *architecture, size_t layer)
{
    const struct family *family = architecture->family;
    struct sublayer_layout layout =
        sublayer_with(architecture, layer, family->attention, "self_attn");

    layout.norm_name = "input_layernorm";
    layout.rope = &architecture->rope;
    if (family->has_output_norms)
        layout.output_norm_name = "post_attention_layernorm";
    if (is_local_layer(architecture, layer)) {
        layout.window = architecture->window;
        if (family->windowing->has_own_rope && !layout.block->has_pools)
            layout.rope = &architecture->local_rope;
    }
    if (architecture->hyper.streams)
        layout.connection = &attention_connection;
    return layout;
}

static struct sublayer_layout mlp_of(const struct architecture *architecture, size_t layer)
{
    const struct family *family = architecture->family;
    const struct block_kind *kind =
        is_sparse_layer(architecture, layer) ? mixture_kind_of(family) : &mlp_block;
    struct sublayer_layout layout = sublayer_with(architecture, layer, kind, "mlp");

    layout.norm_name = "post_attention_layernorm";
    if (family->has_output_norms) {
        layout.norm_name = "pre_feedforward_layernorm";
        layout.output_norm_name = "post_feedforward_layernorm";
    }
    if (kind == &parallel_mixture_block) {
        layout.norm_name = "pre_feedforward_layernorm_2";
        layout.routed_norm_name = "post_feedforward_layernorm_2";
    }
    if (family->has_layer_scalar)
        layout.scalar_name = "layer_scalar";
    if (architecture->hyper.streams)
        layout.connection = &mlp_connection;
    return layout;
}

struct layer_layout layer_layout_of(const struct architecture *architecture, size_t layer)
{
    return (struct layer_layout){ { [ATTENTION_SUBLAYER] = attention_of(architecture, layer),
                                    [MLP_SUBLAYER] = mlp_of(architecture, layer) } };
}

/* ---- Reading ---- */

static void read_window(struct architecture *architecture, const struct windowing *windowing,
                        const struct settings *settings)
{
    json_object *config = settings->config;
    bool is_stated = json_object_object_get_ex(config, "sliding_window", NULL); /* null too */

    if (windowing->has_switch && !read_flag(settings, config, "use_sliding_window", false))
        return;
    int64_t window = windowing->is_linear ? 0 : read_integer(settings, "sliding_window", 0);
    architecture->window = is_stated ? (uint64_t)MAX(window, 0) : windowing->usual_size;
    if (windowing->layers == LOCAL_PERIODIC)
        architecture->period =
            read_size(settings, windowing->period_key, windowing->usual_period, MAX_DEPTH);
    else if (windowing->layers != LOCAL_ALL)
        architecture->window_limit = read_integer(settings, "max_window_layers", 28);
    if (windowing->has_layer_types)
        architecture->layer_types = read_list(settings, "layer_types");
}

static bool has_dense_mlp(const struct architecture *architecture)
{
    for (size_t layer = 0; layer < architecture->depth; layer++) {
        const struct block_kind *kind = mlp_of(architecture, layer).block;
        if (kind == &mlp_block || kind == &parallel_mixture_block)
            return true;
    }
    return false;
}

static struct hyper_connections read_hyper_connections(const struct settings *settings)
{
    enum { MOST_STEPS = 1000 };
    struct hyper_connections hyper = { .streams = read_size(settings, "hc_mult", 4, MAX_STREAMS) };

    hyper.steps = read_size(settings, "hc_sinkhorn_iters", 20, MOST_STEPS);
    hyper.epsilon = (float)read_real(settings, settings->config, "hc_eps", 1e-6, 0);
    return hyper;
}

int architecture_read_shapes(struct architecture *architecture, const struct checkpoint *checkpoint,
                             struct error *err)
{
    const struct family *family = find_family(checkpoint, err);
    json_object *config = checkpoint->config;
    struct settings settings = settings_of(checkpoint, err);

    *architecture = (struct architecture){ .family = family };
    if (!family)
        return -1;
    architecture->is_tied =
        read_flag(&settings, config, "tie_word_embeddings", config_ties_embeddings(config));
    architecture->vocabulary = read_size(&settings, "vocab_size", 0, MAX_VOCABULARY);
    architecture->hidden = read_size(&settings, "hidden_size", 0, MAX_WIDTH);
    architecture->depth = read_size(&settings, "num_hidden_layers", 0, MAX_DEPTH);
    architecture->heads = read_size(&settings, "num_attention_heads", 0, MAX_WIDTH);
    if (family->windowing)
        read_window(architecture, family->windowing, &settings);
    if (family->has_hyper_connections)
        architecture->hyper = read_hyper_connections(&settings);
    family->attention->read(architecture, &settings);
    if (family->mixture &&
        (!family->mixture->keys.is_enabled ||
         read_flag(&settings, settings.config, family->mixture->keys.is_enabled, false)))
        mixture_kind_of(family)->read(architecture, &settings);
    const char *width_key = family->mlp_width_key ? family->mlp_width_key : "intermediate_size";
    if (json_member(settings.config, width_key) || has_dense_mlp(architecture))
        architecture->intermediate = read_size(&settings, width_key, 0, MAX_WIDTH);
    return has_error(err) ? -1 : 0;
}

static double read_factor(const struct settings *settings, const char *key)
{
    return read_real(settings, settings->config, key, 1, 0);
}

/* `boost` is what RoPE's scaling asks of latent attention. */
static double read_attention_scale(const struct architecture *architecture,
                                   const struct settings *settings, double boost)
{
    switch (architecture->family->score_scale) {
    case SCORES_BY_SCALAR:
        return 1 / sqrt(read_factor(settings, "query_pre_attn_scalar"));
    case SCORES_BY_MULTIPLIER:
        return read_factor(settings, "attention_multiplier");
    case SCORES_UNSCALED:
        return 1;
    default:
        return (architecture->kv_rank ? boost * boost : 1) / sqrt((double)architecture->head_width);
    }
}

static void read_scales(struct architecture *out, const struct settings *settings)
{
    const struct family *family = out->family;

    out->embedding_scale = family->scales_embedding ? sqrt((double)out->hidden) : 1;
    out->output_scale = 1;
    out->logit_scale = 1;
    if (family->has_multipliers) {
        out->embedding_scale = read_factor(settings, "embedding_multiplier");
        out->output_scale = read_factor(settings, "residual_multiplier");
        out->logit_scale = 1 / read_factor(settings, "logits_scaling");
    }
    if (family->caps_logits && json_member(settings->config, "final_logit_softcapping"))
        out->logit_cap = read_factor(settings, "final_logit_softcapping");
    if (family->gating == GATING_CLAMPED)
        out->clamped = (struct clamped_gating){ (float)read_factor(settings, "swiglu_limit"),
                                                (float)read_factor(settings, "swiglu_alpha"),
                                                family->gate_offset };
}

int architecture_read_arithmetic(struct architecture *out, const struct checkpoint *checkpoint,
                                 struct error *err)
{
    const struct family *family = out->family;
    struct settings settings = settings_of(checkpoint, err);

    if (family->is_not_run)
        return 0;
    out->epsilon = read_real(&settings, settings.config, "rms_norm_eps",
                             family->epsilon ? family->epsilon : 1e-6, 0);
    out->rope.is_interleaved =
        family->is_interleaved && read_flag(&settings, settings.config, "rope_interleave", true);

    double boost = read_rope(&out->rope, &settings, family->theta ? family->theta : 10000);
    out->attention_scale = read_attention_scale(out, &settings, boost);
    if (out->pools) {
        read_pooled_ropes(&out->rope, &out->local_rope, &settings);
    } else if (family->windowing && family->windowing->has_own_rope) {
        out->local_rope.width = out->head_width;
        read_local_rope(&out->local_rope, &settings);
    }
    read_scales(out, &settings);
    return has_error(err) ? -1 : 0;
}

/* ---- What the forward pass lacks ---- */

static void check_activation(const struct family *family, const struct settings *settings)
{
    bool is_gelu = family->gating == GATING_GELU;
    const char *key = is_gelu ? "hidden_activation" : "hidden_act";
    const char *activation = json_string(settings->config, key);

    if (activation &&
        !matches_any(activation, is_gelu ? LIST("gelu_pytorch_tanh") : LIST("silu", "swish")))
        not_implemented(settings, key, activation);
}

static void check_layer_types(const struct architecture *architecture,
                              const struct settings *settings)
{
    for (size_t i = 0; i < json_length(architecture->layer_types); i++) {
        json_object *type = json_object_array_get_idx(architecture->layer_types, i);
        if (!text_is(json_text(type), "full_attention") &&
            !text_is(json_text(type), local_type_of(architecture->family->windowing))) {
            not_implemented(settings, "entry in layer_types", json_compact(type));
            return;
        }
    }
}

void check_variant(const struct family *family, const struct settings *settings)
{
    json_object *config = settings->config;

    for (const char *const *key = family->unimplemented; key && *key; key++) {
        json_object *value = json_member(config, *key);
        if (value ? json_object_get_boolean(value) : read_flag(settings, config, *key, false))
            not_implemented(settings, *key, value ? json_compact(value) : "not stated as 0");
    }
}

static void check_implemented(const struct architecture *architecture,
                              const struct settings *settings)
{
    json_object *config = settings->config;

    check_activation(architecture->family, settings);
    if (!read_flag(settings, config, "is_causal", true))
        not_implemented(settings, "is_causal", "false");
    if (text_is(json_string(config, "use_bidirectional_attention"), "all"))
        not_implemented(settings, "use_bidirectional_attention", "all");
    check_variant(architecture->family, settings);
    if (architecture->family->must_state_rope &&
        !json_member(config, first_key(settings, LIST("rope_parameters", "rope_scaling"))))
        not_implemented(settings, "rope_parameters", "left out");
    check_rope_implemented(&architecture->rope, settings);
    check_layer_types(architecture, settings);
}

int architecture_read(struct architecture *architecture, const struct checkpoint *checkpoint,
                      struct error *err)
{
    const struct family *family = family_of(checkpoint->config);
    struct settings settings = settings_of(checkpoint, err);

    if (family && family->is_not_run) {
        err->is_unsupported = true;
        refuse_family(checkpoint, config_model_type(checkpoint->config), err);
        return -1;
    }
    if (architecture_read_shapes(architecture, checkpoint, err) ||
        architecture_read_arithmetic(architecture, checkpoint, err))
        return -1;
    check_implemented(architecture, &settings);
    return has_error(err) ? -1 : 0;
}
