#include "src/model/linears.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "formats/view.h"

/* The tensors that hold a layer's experts, or in a layout that is served as slabs, one expert. */
struct stacks {
    const struct expert_layout *layout;
    struct module_name mixture;
    const struct tensor *weights[STACK_PARTS], *biases[STACK_PARTS];
    uint64_t first_expert, experts;
    bool is_transposed;
};

static const struct tensor *find_tensor(const struct checkpoint *checkpoint, const char *parent,
                                        const char *stack, const char *const *ends)
{
    const struct tensor *tensor = NULL;
    char name[3 * MAX_NAME_BYTES];

    for (; *ends && !tensor; ends++) {
        snprintf(name, sizeof name, "%s%s%s", parent, stack, *ends);
        tensor = table_get(&checkpoint->by_name, name);
    }
    return tensor;
}

/* Some quantizers add ".weight" to a stack's name. Returns the mixture's length in `name`, or 0. */
static size_t mixture_length(const char *name, const char *stack)
{
    if (ends_with(name, stack))
        return strlen(name) - strlen(stack);
    if (ends_with(name, ".weight") && ends_with(module_of(name).text, stack))
        return strlen(name) - strlen(".weight") - strlen(stack);
    return 0;
}

static void find_part(struct stacks *stacks, const struct checkpoint *checkpoint,
                      enum expert_part part, const char *parent, const char *stack)
{
    stacks->weights[part] = find_tensor(checkpoint, parent, stack, LIST("", ".weight"));
    stacks->biases[part] = find_tensor(checkpoint, parent, stack, LIST("_bias", ".bias"));
}

/* These two find the siblings of a tensor, if it has one of the layout's names. */
static bool find_stacks(struct stacks *stacks, const struct checkpoint *checkpoint,
                        const struct tensor *tensor)
{
    size_t length = 0;

    for (enum expert_part part = 0; part < STACK_PARTS && !length; part++)
        length = mixture_length(tensor->name, stacks->layout->stacks[part]);
    if (!length)
        return false;
    snprintf(stacks->mixture.text, sizeof stacks->mixture.text, "%.*s", (int)length, tensor->name);
    stacks->experts = tensor->shape.dims[0];
    for (enum expert_part part = 0; part < STACK_PARTS; part++)
        find_part(stacks, checkpoint, part, stacks->mixture.text, stacks->layout->stacks[part]);
    return true;
}

static bool find_slabs(struct stacks *stacks, const struct checkpoint *checkpoint,
                       const struct tensor *tensor)
{
    struct module_name expert = module_of(module_of(tensor->name).text);
    const char *number = last_part(expert.text, '.');

    if (!is_expert_slab(stacks->layout, module_of(tensor->name).text))
        return false;
    stacks->mixture = module_of(module_of(expert.text).text);
    stacks->first_expert = strtoull(number, NULL, 10);
    stacks->experts = 1;
    for (enum expert_part part = 0; part < STACK_PARTS; part++)
        find_part(stacks, checkpoint, part, expert.text,
                  strrchr(stacks->layout->stacks[part], '.'));
    return stacks->weights[STACK_GATE];
}

static uint64_t parts_in_stack(const struct stacks *stacks, enum expert_part part)
{
    return part != STACK_DOWN && fuses_gate_and_up(stacks->layout) ? 2 : 1;
}

static bool part_fits(const struct stacks *stacks, enum expert_part part, uint64_t rows,
                      uint64_t cols)
{
    const struct tensor *weight = stacks->weights[part], *bias = stacks->biases[part];

    rows *= parts_in_stack(stacks, part);
    if (!weight || weight->shape.rank != stacks->weights[STACK_DOWN]->shape.rank ||
        !(weight->scale || is_plain_float(weight->data->dtype)) ||
        weight->rows != stacks->experts * (stacks->is_transposed ? cols : rows) ||
        weight->cols != (stacks->is_transposed ? rows : cols) ||
        (weight->shape.rank == 3 && weight->shape.dims[0] != stacks->experts))
        return false;
    return !bias || (stacks->layout->has_biases && bias->rows == stacks->experts &&
                     bias->cols == rows && is_plain_float(bias->data->dtype));
}

static bool shapes_fit(const struct stacks *stacks)
{
    const struct tensor *down = stacks->weights[STACK_DOWN];
    uint64_t rows = down->rows / stacks->experts;
    uint64_t hidden = stacks->is_transposed ? down->cols : rows;
    uint64_t width = stacks->is_transposed ? rows : down->cols;

    return part_fits(stacks, STACK_GATE, width, hidden) &&
           part_fits(stacks, STACK_UP, width, hidden) &&
           part_fits(stacks, STACK_DOWN, hidden, width);
}

/* A family that is published transposed is also saved the other way. No pair of shapes fits both
 * readings, so the shapes decide. */
static bool can_split(struct stacks *stacks)
{
    if (!stacks->weights[STACK_DOWN] || stacks->experts > MAX_EXPERTS)
        return false;
    if (shapes_fit(stacks))
        return true;
    stacks->is_transposed = stacks->layout->is_transposed;
    return shapes_fit(stacks);
}

/* Of the rows of a slab, those of one part. */
static struct slice rows_of_part(const struct stacks *stacks, enum expert_part part, uint64_t rows)
{
    uint64_t parts = parts_in_stack(stacks, part), index = part % parts;

    if (stacks->layout->is_interleaved)
        return (struct slice){ index, rows / parts, parts };
    return (struct slice){ index * rows / parts, rows / parts, 1 };
}

static const struct tensor *bias_of(const struct stacks *stacks, enum expert_part part,
                                    uint64_t expert, const char *linear, struct arena *arena)
{
    struct tensor bias = *stacks->biases[part];

    bias.shape = SHAPE(arena, bias.rows, bias.cols);
    bias = view_rows(&bias, (struct slice){ expert, 1, 1 }, arena);
    bias = view_columns(&bias, rows_of_part(stacks, part, bias.cols), arena);
    bias.name = arena_printf(arena, "%s.bias", linear);
    bias.shape = SHAPE(arena, bias.cols);
    return arena_copy(arena, &bias, sizeof bias);
}

/* The part of the first expert, with no name. */
static struct linear first_of_part(const struct stacks *stacks, enum expert_part part,
                                   struct arena *arena)
{
    const struct tensor *whole = stacks->weights[part];
    struct tensor view = stacks->is_transposed ? view_transposed(whole, arena) : *whole;
    struct slice rows = rows_of_part(stacks, part, view.rows / stacks->experts);

    if (rows.step > 1)
        view = view_rows(&view, rows, arena);
    bool is_whole = !stacks->is_transposed && rows.step == 1;
    return (struct linear){ .tensor = is_whole ? whole : arena_copy(arena, &view, sizeof view),
                            .first_row = rows.step > 1 ? 0 : rows.first,
                            .rows = rows.count,
                            .cols = view.cols,
                            .whole = whole,
                            .whole_bias = stacks->biases[part] };
}

static int add_experts(struct linear_set *linears, const struct stacks *stacks,
                       const struct tensor *tensor, struct error *err)
{
    struct arena *arena = &linears->arena;
    struct linear firsts[STACK_PARTS] = { 0 };

    for (enum expert_part part = 0; part < STACK_PARTS; part++)
        if (stacks->weights[part] == tensor)
            firsts[part] = first_of_part(stacks, part, arena);
    for (uint64_t i = 0; i < stacks->experts * STACK_PARTS; i++) {
        uint64_t expert = i / STACK_PARTS;
        enum expert_part part = i % STACK_PARTS;
        struct linear linear = firsts[part];
        if (!linear.tensor)
            continue;
        if (linears->all.count == MAX_TENSORS)
            return refuse(err, "%s: with its experts split, over the limit of %d tensors",
                          tensor->data->file->path, MAX_TENSORS);
        linear.name = arena_printf(arena, "%s.experts.%" PRIu64 ".%s", stacks->mixture.text,
                                   stacks->first_expert + expert, expert_part_names[part]);
        linear.role = role_of(linear.name);
        linear.first_row += expert * (linear.tensor->rows / stacks->experts);
        if (linear.whole_bias)
            linear.bias = bias_of(stacks, part, expert, linear.name, arena);
        array_push(&linears->all, linear);
    }
    linears->has_own_layout |= stacks->is_transposed || stacks->layout->is_interleaved ||
                               !is_fused_experts(tensor->name, tensor->shape);
    return 0;
}

bool is_fused_experts(const char *tensor, struct shape shape)
{
    const char *const *stacks = usual_expert_layout.stacks;

    return shape.rank == 3 && (mixture_length(tensor, stacks[STACK_GATE]) ||
                               mixture_length(tensor, stacks[STACK_DOWN]));
}

/* A family with names of its own may be saved under transformers' too. */
static bool find_siblings(struct stacks *stacks, const struct checkpoint *checkpoint,
                          const struct tensor *tensor)
{
    if (tensor->shape.rank == 2)
        return ends_with(tensor->name, ".weight") && find_slabs(stacks, checkpoint, tensor);
    if (tensor->shape.rank != 3)
        return false;
    if (find_stacks(stacks, checkpoint, tensor))
        return true;
    stacks->layout = &usual_expert_layout;
    return find_stacks(stacks, checkpoint, tensor);
}

static int add_tensor(struct linear_set *linears, const struct checkpoint *checkpoint,
                      const struct expert_layout *layout, const struct tensor *tensor,
                      struct error *err)
{
    bool is_weight = ends_with(tensor->name, ".weight");
    bool is_stack = stacks_experts(tensor->name, tensor->shape);
    struct stacks stacks = { .layout = layout };

    if (find_siblings(&stacks, checkpoint, tensor)) {
        if (!stacks.weights[STACK_DOWN])
            return refuse(
                err, "%s: fused experts %s lack their down_proj; check that every shard is there",
                tensor->data->file->path, tensor->name);
        if (can_split(&stacks))
            return add_experts(linears, &stacks, tensor, err);
        is_stack |= tensor->shape.rank == 2;
    }
    if (!is_stack && !(is_weight && tensor->shape.rank == 2))
        return 0;
    size_t length = strlen(tensor->name) - (is_weight ? strlen(".weight") : 0);
    const char *name = arena_copy(&linears->arena, tensor->name, length);
    array_push(&linears->all,
               (struct linear){ name, is_stack ? ROLE_EXPERT_STACK : role_of(name), tensor, 0,
                                tensor->rows, tensor->cols, .whole = tensor });
    return 0;
}

int linears_find(struct linear_set *linears, const struct checkpoint *checkpoint, struct error *err)
{
    const struct expert_layout *layout = expert_layout_of(checkpoint->config);

    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        if (!tensor->rows || !tensor->cols ||
            !(tensor->scale || is_plain_float(tensor->data->dtype)))
            continue;
        if (add_tensor(linears, checkpoint, layout, tensor, err))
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
