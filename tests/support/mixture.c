#include "tests/support/mixture.h"

enum { VOCABULARY = 50, HEADS = 2, RANK = 24, PLAIN = 16, ROTARY = 8, VALUE = 12 };

static void add_matrix(struct model *model, const char *parent, const char *name, size_t rows,
                       size_t cols)
{
    add_random(model, text("%s.%s.weight", parent, name), BF16, SHAPE(rows, cols));
}

static void add_norm(struct model *model, const char *parent, const char *name, size_t width)
{
    struct tensor *norm = add_random(model, text("%s.%s.weight", parent, name), BF16, SHAPE(width));

    for (size_t i = 0; i < width; i++)
        set_value(norm, i, 1 + value_at(norm, i));
}

static void add_mlp(struct model *model, const struct mixture *sizes, const char *mlp)
{
    add_matrix(model, mlp, "gate_proj", sizes->width, sizes->hidden);
    add_matrix(model, mlp, "up_proj", sizes->width, sizes->hidden);
    add_matrix(model, mlp, "down_proj", sizes->hidden, sizes->width);
}

static void add_latent_attention(struct model *model, size_t hidden, const char *name)
{
    size_t heads = HEADS;

    add_matrix(model, name, "q_a_proj", RANK, hidden);
    add_norm(model, name, "q_a_layernorm", RANK);
    add_matrix(model, name, "q_b_proj", heads * (PLAIN + ROTARY), RANK);
    add_matrix(model, name, "kv_a_proj_with_mqa", RANK + ROTARY, hidden);
    add_norm(model, name, "kv_a_layernorm", RANK);
    add_matrix(model, name, "kv_b_proj", heads * (PLAIN + VALUE), RANK);
    add_matrix(model, name, "o_proj", hidden, heads * VALUE);
}

static void add_experts(struct model *model, const struct mixture *sizes, const char *mlp)
{
    const char *owner = sizes->is_ernie ? "moe_statics" : "gate";

    add_matrix(model, mlp, "gate", sizes->experts, sizes->hidden);
    add_random(model, text("%s.%s.e_score_correction_bias", mlp, owner), F32,
               sizes->is_ernie ? SHAPE(1, sizes->experts) : SHAPE(sizes->experts));
    add_mlp(model, sizes, text("%s.shared_experts", mlp));
    for (size_t i = 0; i < sizes->experts; i++)
        add_mlp(model, sizes, text("%s.experts.%zu", mlp, i));
}

static void add_layer(struct model *model, const struct mixture *sizes, const char *layer,
                      bool is_sparse)
{
    add_norm(model, layer, "input_layernorm", sizes->hidden);
    add_norm(model, layer, "post_attention_layernorm", sizes->hidden);
    if (sizes->is_ernie)
        for (const char *part = "qkvo"; *part; part++)
            add_matrix(model, layer, text("self_attn.%c_proj", *part), sizes->hidden,
                       sizes->hidden);
    else
        add_latent_attention(model, sizes->hidden, text("%s.self_attn", layer));
    (is_sparse ? add_experts : add_mlp)(model, sizes, text("%s.mlp", layer));
}

const char *predictor_of(bool is_ernie)
{
    return is_ernie ? "model.mtp_block.0" : "model.layers.2";
}

static void add_predictor(struct model *model, const struct mixture *sizes)
{
    const char *layer = predictor_of(sizes->is_ernie);
    size_t hidden = sizes->hidden;

    add_layer(model, sizes, layer, !sizes->is_ernie);
    if (sizes->is_ernie) {
        add_norm(model, "model", "mtp_emb_norm.0", hidden);
        add_norm(model, "model", "mtp_hidden_norm.0", hidden);
        add_matrix(model, "model", "mtp_linear_proj.0", hidden, 2 * hidden);
        return;
    }
    add_norm(model, layer, "enorm", hidden);
    add_norm(model, layer, "hnorm", hidden);
    add_norm(model, layer, "shared_head.norm", hidden);
    add_matrix(model, layer, "eh_proj", hidden, 2 * hidden);
    add_matrix(model, layer, "embed_tokens", VOCABULARY, hidden);
    add_matrix(model, layer, "shared_head.head", VOCABULARY, hidden);
}

static json_object *config_of(const struct mixture *sizes)
{
    const char *family =
        sizes->is_ernie
            ? text("'model_type': 'ernie4_5_moe', 'moe_num_experts': %zu, 'moe_k': 2, "
                   "'moe_num_shared_experts': 1, 'moe_layer_start_index': 1",
                   sizes->experts)
            : text("'model_type': 'deepseek_v3', 'n_routed_experts': %zu, 'n_shared_experts': 1, "
                   "'num_experts_per_tok': 2, 'first_k_dense_replace': 1, 'q_lora_rank': %d, "
                   "'kv_lora_rank': %d, 'qk_nope_head_dim': %d, 'qk_rope_head_dim': %d, "
                   "'v_head_dim': %d",
                   sizes->experts, RANK, RANK, PLAIN, ROTARY, VALUE);

    return parse_json(text("{%s, 'torch_dtype': 'bfloat16', 'num_hidden_layers': 2, "
                           "'hidden_size': %zu, 'intermediate_size': %zu, 'vocab_size': %d, "
                           "'moe_intermediate_size': %zu, 'num_attention_heads': %d, "
                           "'tie_word_embeddings': false}",
                           family, sizes->hidden, sizes->width, VOCABULARY, sizes->width, HEADS));
}

struct model *make_mixture(struct mixture sizes)
{
    struct model *model = new_model(NULL);

    sizes.experts = sizes.experts ? sizes.experts : 4;
    sizes.hidden = sizes.hidden ? sizes.hidden : 64;
    sizes.width = sizes.width ? sizes.width : 32;
    model->config = config_of(&sizes);
    add_matrix(model, "model", "embed_tokens", VOCABULARY, sizes.hidden);
    add_layer(model, &sizes, "model.layers.0", false);
    add_layer(model, &sizes, "model.layers.1", true);
    if (sizes.predicts)
        add_predictor(model, &sizes);
    add_norm(model, "model", "norm", sizes.hidden);
    add_random(model, "lm_head.weight", BF16, SHAPE(VOCABULARY, sizes.hidden));
    return model;
}
