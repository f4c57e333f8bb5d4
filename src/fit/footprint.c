#include "src/fit/footprint.h"

#include "src/model/architecture.h"
#include "src/model/settings.h"

enum { MAX_SIZE = 1 << 19, MAX_LAYERS = 4096 };

/* Some families have their own. */
static uint64_t usual_head_width(const struct checkpoint *checkpoint, uint64_t hidden,
                                 uint64_t heads)
{
    struct architecture known;
    struct error unknown = { 0 };

    return architecture_read(&known, checkpoint, &unknown) ? MAX(hidden / heads, 1)
                                                           : known.head_width;
}

int attention_shape_read(struct attention_shape *shape, const struct checkpoint *checkpoint,
                         struct error *err)
{
    json_object *nested = json_member(checkpoint->config, "text_config");
    struct settings settings = { nested ? nested : checkpoint->config, checkpoint->folder, err };

    *shape = (struct attention_shape){
        .layers = read_size(
            &settings, first_key(&settings, LIST("num_hidden_layers", "num_layers", "n_layer")), 0,
            MAX_LAYERS),
        .heads = read_size(&settings, first_key(&settings, LIST("num_attention_heads", "n_head")),
                           0, MAX_SIZE),
        .longest = longest_context(settings.config),
    };
    uint64_t hidden =
        read_size(&settings, first_key(&settings, LIST("hidden_size", "n_embd")), 0, MAX_SIZE);
    shape->kv_heads = read_size(
        &settings, first_key(&settings, LIST("num_key_value_heads", "multi_query_group_num")),
        shape->heads, MAX_SIZE);
    if (json_member(settings.config, "kv_lora_rank"))
        shape->latent_width = read_size(&settings, "kv_lora_rank", 0, MAX_SIZE) +
                              read_size(&settings, "qk_rope_head_dim", 0, MAX_SIZE);
    else
        shape->head_width = read_size(&settings, "head_dim",
                                      usual_head_width(checkpoint, hidden, shape->heads), MAX_SIZE);
    return has_error(err) ? -1 : 0;
}

bool can_split(const struct attention_shape *shape, unsigned devices)
{
    return shape->heads % devices == 0 &&
           (shape->kv_heads % devices == 0 || devices % shape->kv_heads == 0);
}

/* Every head reads MLA's latent, so each device has all of it. */
uint64_t cache_bytes(const struct attention_shape *shape, enum dtype dtype, unsigned devices)
{
    uint64_t values =
        shape->latent_width + 2 * divide_up(shape->kv_heads, devices) * shape->head_width;
    return shape->layers * values * dtype_bytes(dtype);
}

/* `module` is the piece's name without its last part. */
static uint64_t *share_for(struct footprint *footprint, const struct piece *piece,
                           const char *module)
{
    const char *leaf = last_part(module, '.');
    enum role role = role_of(module);
    bool is_weight = piece->shape.rank > 1 && piece->shape.dims[piece->shape.rank - 1] > 1;

    if (piece->tensor && is_fused_experts(piece->tensor) && is_weight)
        return &footprint->split;
    if (role == ROLE_EMBEDDING || role == ROLE_HEAD || text_is(leaf, "kv_b_proj"))
        return &footprint->split;
    if (role != ROLE_PROJECTION ||
        matches_any(leaf, LIST("q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv")))
        return &footprint->copied;
    if (matches_any(leaf, LIST("[kv]_proj")))
        return &footprint->by_kv_head;
    /* These are cut by columns, so each device needs the scale and bias of every row. */
    if (!is_weight && matches_any(leaf, LIST("o_proj", "down_proj", "w2", "wo", "wo_b", "dense",
                                             "dense_4h_to_h", "out_proj")))
        return &footprint->copied;
    return &footprint->split;
}

struct footprint footprint_of(const struct plan *plan)
{
    struct footprint footprint = { 0 };

    for (const struct planned_file *file = plan->files.items;
         file < plan->files.items + plan->shard_count; file++)
        for (const struct piece *piece = file->pieces + 1; piece < file->pieces + file->piece_count;
             piece++)
            *share_for(&footprint, piece, module_of(piece->name).text) += piece->size;
    return footprint;
}

uint64_t weight_bytes(struct footprint footprint, const struct attention_shape *shape,
                      unsigned devices)
{
    return footprint.copied + divide_up(footprint.split, devices) +
           divide_up(footprint.by_kv_head, MIN(devices, shape->kv_heads));
}
