/* Kimi Delta Attention, the linear attention of GLM-5.3-Flash, which is not run. Its decay (f) and
 * its output gate (g) each pass a narrow pair of linears. The family's other layers have MLA. */
#include "src/model/architecture.h"

enum { MAX_KDA_SIDE = 512 };

enum { HIDDEN, HEADS, HEAD, CHANNELS, TAPS };

// clang-format off
static const struct block_part parts[] = {
    { "q_proj",   .rows = CHANNELS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "k_proj",   .rows = CHANNELS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "v_proj",   .rows = CHANNELS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "b_proj",   .rows = HEADS, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "f_a_proj", .rows = HEAD, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "g_a_proj", .rows = HEAD, .cols = HIDDEN, .reads = BLOCK_INPUT },
    { "f_b_proj", .rows = CHANNELS, .cols = HEAD, .reads = FLOAT_INPUT },
    { "g_b_proj", .rows = CHANNELS, .cols = HEAD, .reads = FLOAT_INPUT },
    { "o_proj",   .rows = HIDDEN, .cols = CHANNELS, .reads = FLOAT_INPUT },
    { "q_conv1d", PART_CONVOLUTION, .rows = CHANNELS, .cols = TAPS },
    { "k_conv1d", PART_CONVOLUTION, .rows = CHANNELS, .cols = TAPS },
    { "v_conv1d", PART_CONVOLUTION, .rows = CHANNELS, .cols = TAPS },
    { "A_log",    PART_VECTOR, .rows = HEADS },
    { "dt_bias",  PART_VECTOR, .rows = CHANNELS },
    { "o_norm",   PART_NORM, .rows = HEAD },
};
// clang-format on

/* The release nests each size, and transformers saves it at the top too. */
static uint64_t read_nested(const struct settings *settings, const char *key, const char *flat_key,
                            uint64_t usual)
{
    struct settings nested = *settings;

    nested.config = json_member(settings->config, "linear_attn_config");
    return read_size(&nested, key, read_size(settings, flat_key, usual, MAX_KDA_SIDE),
                     MAX_KDA_SIDE);
}

static void read_heads(struct architecture *out, const struct settings *settings)
{
    indexed_attention_block.read(out, settings);
    out->indexer.pool = read_size(settings, "index_kpool", 16, MAX_WIDTH);
    out->delta.value_heads = read_nested(settings, "num_heads", "linear_num_heads", 64);
    out->delta.value_width = read_nested(settings, "head_dim", "linear_head_dim", 128);
    out->delta.taps = read_nested(settings, "short_conv_kernel_size", "linear_conv_kernel_dim", 4);
}

static struct block_sizes measure(const struct architecture *sizes)
{
    const struct delta_heads *delta = &sizes->delta;

    return (struct block_sizes){ .of = { [HIDDEN] = sizes->hidden,
                                         [HEADS] = delta->value_heads,
                                         [HEAD] = delta->value_width,
                                         [CHANNELS] = delta->value_heads * delta->value_width,
                                         [TAPS] = delta->taps } };
}

/* An MTP layer has MLA. */
static const struct block_kind *kind_for_layer(const struct architecture *sizes, size_t layer)
{
    if (layer < sizes->depth && is_local_layer(sizes, layer))
        return &kda_block;
    return indexed_attention_block.for_layer(sizes, layer);
}

const struct block_kind kda_block = { parts, COUNT_OF(parts), .for_layer = kind_for_layer,
                                      .read = read_heads, .measure = measure };
