#include "src/source/layers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define GATE_UP "gate_up_proj"
#define DOWN "down_proj"

enum { MAX_EXPERTS = 65536 };

static void add_layer(struct layer_set *layers, const char *name, const struct tensor *tensor,
                      uint64_t first_row, uint64_t rows)
{
    array_push(&layers->all,
               (struct layer){ name, role_of(name), tensor, first_row, rows, tensor->cols });
}

/* The usual layout is gate_up [E, 2I, H], gate rows first, with down [E, H, I]. Some families
 * store both transposed. No pair of shapes fits both readings, so the shapes decide. */
static int check_fused(const struct tensor *tensor, const struct tensor *gate_up,
                       const struct tensor *down, struct error *err)
{
    const char *path = tensor->data->file->path;

    if (!gate_up || !down || gate_up->shape.rank != 3 || down->shape.rank != 3)
        return refuse(err,
                      "%s: fused experts %s lack their " GATE_UP " or " DOWN
                      "; download the model again",
                      path, tensor->name);
    const uint64_t *in = gate_up->shape.dims, *out = down->shape.dims;
    if (in[0] == out[0] && in[0] <= MAX_EXPERTS && in[1] == 2 * out[2] && in[2] == out[1])
        return 0;
    bool is_transposed = in[2] == 2 * out[1] && in[1] == out[2];
    return refuse(err,
                  "%s: fused experts %s %s have %s, which can be converted but not quantized; "
                  "start from a release with a tensor for each expert",
                  path, gate_up->name, shape_text(gate_up->shape).text,
                  is_transposed ? "the transposed layout of Llama-4, Qwen3-VL-MoE and gpt-oss"
                                : "an unknown layout");
}

static int add_fused(struct layer_set *layers, const struct checkpoint *checkpoint,
                     const struct tensor *tensor, struct error *err)
{
    struct arena *arena = &layers->arena;
    const char *experts = arena_copy(arena, tensor->name, experts_prefix(tensor->name));
    const char *tail = ends_with(tensor->name, ".weight") ? ".weight" : "";
    const struct tensor *gate_up =
        table_get(&checkpoint->by_name, arena_printf(arena, "%s." GATE_UP "%s", experts, tail));
    const struct tensor *down =
        table_get(&checkpoint->by_name, arena_printf(arena, "%s." DOWN "%s", experts, tail));

    if (check_fused(tensor, gate_up, down, err))
        return -1;
    uint64_t parts = tensor == down ? 1 : 2, rows = tensor->shape.dims[1] / parts;
    if (layers->all.count + tensor->shape.dims[0] * parts > MAX_TENSORS)
        return refuse(err, "%s: with its experts split, over the limit of %d tensors",
                      checkpoint->path, MAX_TENSORS);
    for (uint64_t i = 0; i < tensor->shape.dims[0] * parts; i++) {
        const char *leaf = tensor == down ? DOWN : i % 2 ? "up_proj" : "gate_proj";
        add_layer(layers, arena_printf(arena, "%s.%" PRIu64 ".%s", experts, i / parts, leaf),
                  tensor, i * rows, rows);
    }
    return 0;
}

bool is_fused_experts(const struct tensor *tensor)
{
    static const char *const tails[] = { "." GATE_UP, "." DOWN, "." GATE_UP ".weight",
                                         "." DOWN ".weight", NULL };
    size_t prefix = experts_prefix(tensor->name);

    return tensor->shape.rank == 3 && prefix && matches_any(tensor->name + prefix, tails);
}

int layers_find(struct layer_set *layers, const struct checkpoint *checkpoint, struct error *err)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        if (!tensor->rows || !tensor->cols ||
            !(tensor->scale || is_plain_float(tensor->data->dtype)))
            continue;
        if (is_fused_experts(tensor) && add_fused(layers, checkpoint, tensor, err))
            return -1;
        if (tensor->shape.rank == 2 && ends_with(tensor->name, ".weight")) {
            size_t length = strlen(tensor->name) - strlen(".weight");
            add_layer(layers, arena_copy(&layers->arena, tensor->name, length), tensor, 0,
                      tensor->rows);
        }
    }
    for (size_t i = 0; i < layers->all.count; i++) {
        const struct layer *layer = &layers->all.items[i];
        if (table_add(&layers->by_name, layer->name, layer))
            return refuse(err, "%s: %s is stored both fused and alone; download the model again",
                          layer->tensor->data->file->path, layer->name);
    }
    return 0;
}

void layers_free(struct layer_set *layers)
{
    free(layers->all.items);
    table_free(&layers->by_name);
    arena_free(&layers->arena);
}
