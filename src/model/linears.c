#include "src/model/linears.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define GATE_UP "gate_up_proj"
#define DOWN "down_proj"

static const struct tensor *fused_sibling(const struct checkpoint *checkpoint,
                                          const struct tensor *tensor, const char *leaf)
{
    char name[2 * MAX_NAME_BYTES];

    snprintf(name, sizeof name, "%.*s.%s%s", (int)experts_prefix(tensor->name), tensor->name, leaf,
             ends_with(tensor->name, ".weight") ? ".weight" : "");
    return table_get(&checkpoint->by_name, name);
}

/* The usual layout is gate_up [E, 2I, H], gate rows first, with down [E, H, I]. Some families
 * store both transposed. No pair of shapes fits both readings, so the shapes decide. */
static bool can_split(const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    if (!is_fused_experts(tensor->name, tensor->shape))
        return false;
    const struct tensor *gate_up = fused_sibling(checkpoint, tensor, GATE_UP);
    const struct tensor *down = fused_sibling(checkpoint, tensor, DOWN);
    if (!gate_up || !down || gate_up->shape.rank != 3 || down->shape.rank != 3)
        return false;
    const uint64_t *in = gate_up->shape.dims, *out = down->shape.dims;
    return in[0] == out[0] && in[0] <= MAX_EXPERTS && in[1] == 2 * out[2] && in[2] == out[1];
}

static int add_fused(struct linear_set *linears, const struct checkpoint *checkpoint,
                     const struct tensor *tensor, struct error *err)
{
    struct arena *arena = &linears->arena;
    const char *experts = arena_copy(arena, tensor->name, experts_prefix(tensor->name));
    const struct tensor *down = fused_sibling(checkpoint, tensor, DOWN);
    uint64_t parts = tensor == down ? 1 : 2, rows = tensor->shape.dims[1] / parts;
    if (linears->all.count + tensor->shape.dims[0] * parts > MAX_TENSORS)
        return refuse(err, "%s: with its experts split, over the limit of %d tensors",
                      checkpoint->path, MAX_TENSORS);
    for (uint64_t i = 0; i < tensor->shape.dims[0] * parts; i++) {
        const char *leaf = tensor == down ? DOWN : i % 2 ? "up_proj" : "gate_proj";
        const char *name = arena_printf(arena, "%s.%" PRIu64 ".%s", experts, i / parts, leaf);
        array_push(&linears->all,
                   (struct linear){ name, role_of(name), tensor, i * rows, rows, tensor->cols });
    }
    return 0;
}

bool is_fused_experts(const char *tensor, struct shape shape)
{
    static const char *const tails[] = { "." GATE_UP, "." DOWN, "." GATE_UP ".weight",
                                         "." DOWN ".weight", NULL };
    size_t prefix = experts_prefix(tensor);

    return shape.rank == 3 && prefix && matches_any(tensor + prefix, tails);
}

static int add_tensor(struct linear_set *linears, const struct checkpoint *checkpoint,
                      const struct tensor *tensor, struct error *err)
{
    bool is_weight = ends_with(tensor->name, ".weight");
    bool is_stack = stacks_experts(tensor->name, tensor->shape);

    if (is_fused_experts(tensor->name, tensor->shape) && !fused_sibling(checkpoint, tensor, DOWN))
        return refuse(err,
                      "%s: fused experts %s lack their " DOWN "; check that every shard is there",
                      tensor->data->file->path, tensor->name);
    if (can_split(checkpoint, tensor))
        return add_fused(linears, checkpoint, tensor, err);
    if (!is_stack && !(is_weight && tensor->shape.rank == 2))
        return 0;
    size_t length = strlen(tensor->name) - (is_weight ? strlen(".weight") : 0);
    const char *name = arena_copy(&linears->arena, tensor->name, length);
    array_push(&linears->all, (struct linear){ name, is_stack ? ROLE_EXPERT_STACK : role_of(name),
                                               tensor, 0, tensor->rows, tensor->cols });
    return 0;
}

int linears_find(struct linear_set *linears, const struct checkpoint *checkpoint, struct error *err)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        if (!tensor->rows || !tensor->cols ||
            !(tensor->scale || is_plain_float(tensor->data->dtype)))
            continue;
        if (add_tensor(linears, checkpoint, tensor, err))
            return -1;
    }
    for (size_t i = 0; i < linears->all.count; i++) {
        const struct linear *linear = &linears->all.items[i];
        if (table_add(&linears->by_name, linear->name, linear))
            return refuse(
                err, "%s: %s is stored both fused and alone; keep the shards of one release only",
                linear->tensor->data->file->path, linear->name);
    }
    return 0;
}

void linears_free(struct linear_set *linears)
{
    free(linears->all.items);
    table_free(&linears->by_name);
    arena_free(&linears->arena);
}
