#include "tests/support/llama.h"

enum { HEADS = 4, KV_HEADS = 2 };

static void add_norm(struct model *model, const struct llama *llama, const char *module)
{
    struct tensor *norm =
        add_random(model, text("%s.weight", module), llama->dtype, SHAPE(llama->hidden));

    for (size_t i = 0; i < llama->hidden; i++)
        set_value(norm, i, 1 + value_at(norm, i));
}

static void add_projection(struct model *model, const struct llama *llama, const char *module,
                           size_t rows, size_t cols)
{
    struct encoding plain = { .dtype = llama->dtype };
    add_encoded(model, text("%s.weight", module), llama->is_fp8 ? BLOCK_FP8 : plain,
                SHAPE(rows, cols));
}

static void add_mlp(struct model *model, const struct llama *llama, const char *mlp)
{
    add_projection(model, llama, text("%s.gate_proj", mlp), llama->intermediate, llama->hidden);
    add_projection(model, llama, text("%s.up_proj", mlp), llama->intermediate, llama->hidden);
    add_projection(model, llama, text("%s.down_proj", mlp), llama->hidden, llama->intermediate);
}

static void add_layer(struct model *model, const struct llama *llama, const char *layer)
{
    size_t hidden = llama->hidden, kv_rows = hidden / HEADS * KV_HEADS;

    add_norm(model, llama, text("%s.input_layernorm", layer));
    add_projection(model, llama, text("%s.self_attn.q_proj", layer), hidden, hidden);
    add_projection(model, llama, text("%s.self_attn.k_proj", layer), kv_rows, hidden);
    add_projection(model, llama, text("%s.self_attn.v_proj", layer), kv_rows, hidden);
    add_projection(model, llama, text("%s.self_attn.o_proj", layer), hidden, hidden);
    add_norm(model, llama, text("%s.post_attention_layernorm", layer));
    if (llama->experts)
        add_random(model, text("%s.mlp.gate.weight", layer), llama->dtype,
                   SHAPE(llama->experts, hidden));
    else
        add_mlp(model, llama, text("%s.mlp", layer));
    for (size_t expert = 0; expert < llama->experts; expert++)
        add_mlp(model, llama, text("%s.mlp.experts.%zu", layer, expert));
}

static void describe(struct model *model, const struct llama *llama)
{
    static const char *const torch_names[DTYPE_COUNT] = {
        [BF16] = "bfloat16", [F16] = "float16", [F32] = "float32"
    };

    model->config = parse_json(
        text("{'architectures': ['LlamaForCausalLM'], 'model_type': 'llama', 'torch_dtype': '%s', "
             "'num_hidden_layers': %zu, 'hidden_size': %zu, 'intermediate_size': %zu, "
             "'vocab_size': %zu, 'num_attention_heads': %d, 'num_key_value_heads': %d, "
             "'rms_norm_eps': 1e-06, 'rope_theta': 10000.0, 'tie_word_embeddings': %s}",
             torch_names[llama->dtype], llama->layers, llama->hidden, llama->intermediate,
             llama->vocabulary, HEADS, KV_HEADS, llama->is_tied ? "true" : "false"));
    if (llama->experts)
        set_config(model, "/num_experts", text("%zu", llama->experts));
    if (llama->is_fp8)
        set_config(model, "/quantization_config", BLOCK_FP8_RULES);
}

struct model *make_llama(struct llama llama)
{
    struct model *model = new_model(NULL);

    llama.layers = llama.layers ? llama.layers : 2;
    llama.hidden = llama.hidden ? llama.hidden : 64;
    llama.intermediate = llama.intermediate ? llama.intermediate : 96;
    llama.vocabulary = llama.vocabulary ? llama.vocabulary : 50;
    llama.dtype = llama.dtype ? llama.dtype : BF16;
    model->seed = llama.seed;
    describe(model, &llama);

    struct shape table = SHAPE(llama.vocabulary, llama.hidden);
    add_random(model, "model.embed_tokens.weight", llama.dtype, table);
    for (size_t i = 0; i < llama.layers; i++) {
        add_layer(model, &llama, text("model.layers.%zu", i));
        model->shard += llama.is_sharded;
    }
    add_norm(model, &llama, "model.norm");
    if (!llama.is_tied)
        add_random(model, "lm_head.weight", llama.dtype, table);
    return model;
}
