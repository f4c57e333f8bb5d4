#include "src/fit/footprint.h"

#include "src/target/launch.h"

enum { MODEST_CONTEXT = 4096, MOST_DEVICES = 1024 };

/* `module` is the piece's name without its last part. */
static uint64_t *share_for(struct footprint *footprint, const struct piece *piece,
                           const char *module)
{
    const char *leaf = last_part(module, '.');
    enum role role = role_of(module);
    bool is_weight = piece->shape.rank > 1 && piece->shape.dims[piece->shape.rank - 1] > 1;

    if (stacks_experts(piece->name, piece->shape))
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
    struct footprint footprint = { .dtype = plan->dtype };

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

uint64_t allowance_bytes(const struct deployment *deployment)
{
    unsigned unused_percent = 100 - server_memory_percent(&deployment->target);

    return deployment->device_bytes / 100 * unused_percent + RUNTIME_GIB * GIB;
}

uint64_t cache_room(const struct deployment *deployment, struct footprint footprint,
                    unsigned devices)
{
    const struct attention_shape *shape = &deployment->shape;
    uint64_t taken = allowance_bytes(deployment) + weight_bytes(footprint, shape, devices);
    uint64_t fixed = cache_bytes_per_sequence(shape, footprint.dtype, devices);

    if (taken >= deployment->device_bytes)
        return 0;
    uint64_t room = server_halves_cache(&deployment->target)
                        ? (deployment->device_bytes - taken) / 2
                        : deployment->device_bytes - taken;
    return room > fixed ? (room - fixed) / cache_bytes_per_token(shape, footprint.dtype, devices)
                        : 0;
}

unsigned least_devices(const struct deployment *deployment, struct footprint footprint,
                       uint64_t context)
{
    for (unsigned devices = 1; devices <= MOST_DEVICES; devices++)
        if (can_split(&deployment->shape, devices) &&
            cache_room(deployment, footprint, devices) >= context)
            return devices;
    return 0;
}

uint64_t modest_context(const struct attention_shape *shape)
{
    return shape->longest ? MIN(shape->longest, (uint64_t)MODEST_CONTEXT) : MODEST_CONTEXT;
}
