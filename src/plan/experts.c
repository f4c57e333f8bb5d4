#include "src/plan/experts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "src/plan/format.h"

/* The linears of one stack or slab, expert by expert. */
struct members {
    ARRAY(const struct planned_linear *) linears;
    size_t per_expert;
};

/* STACK_PARTS unless the linear is <mixture>.experts.<number>.<part>. */
static enum expert_part part_of(const struct linear *linear)
{
    enum expert_part part = 0;

    if (linear->role != ROLE_PROJECTION || !matches_any(linear->name, LIST("*.experts.[0-9]*")))
        return STACK_PARTS;
    while (part < STACK_PARTS && !text_is(last_part(linear->name, '.'), expert_part_names[part]))
        part++;
    return part;
}

static const struct tensor *bias_of(const struct plan *plan, const struct linear *linear)
{
    struct module_name name;

    snprintf(name.text, sizeof name.text, "%s.bias", linear->name);
    return linear->bias ? linear->bias : table_get(&plan->source->by_name, name.text);
}

static bool is_changed(const struct plan *plan, const struct planned_linear *planned)
{
    return planned->scheme || fold_of(planned) ||
           (plan->encoded &&
            table_get(&plan->encoded->by_name, weight_name_of(planned->linear->name).text));
}

/* Stacks in a family's own layout load in more places than its single experts do. */
static bool can_keep_stacks(const struct plan *plan)
{
    if (!plan->policy->linears.has_own_layout ||
        server_of(&plan->policy->target)->refuses_quantized_stacks)
        return false;
    for (size_t i = 0; i < plan->linear_count; i++)
        if (part_of(plan->linears[i].linear) < STACK_PARTS && is_changed(plan, &plan->linears[i]))
            return false;
    return true;
}

struct expert_output expert_output_make(const struct plan *plan, struct reporter *reporter)
{
    json_object *config = plan->source->config;
    struct expert_output output = { .layout = expert_layout_of(config) };

    if (plan->options->scheme) {
        output.form = output.layout->is_served_as_slabs ? EXPERTS_IN_SLABS : EXPERTS_APART;
        output.keeps_stacks = can_keep_stacks(plan);
    } else if (!server_needs_split_experts(&plan->options->target, config)) {
        output.form = EXPERTS_IN_STACKS;
        output.keeps_stacks = true;
    }
    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        if (!is_joined(&output, linear) || !output.layout->has_biases)
            continue;
        const struct tensor *bias = linear->bias ? linear->whole_bias : bias_of(plan, linear);
        if (bias)
            table_add(&output.joined_biases, bias->name, bias);
    }
    /* For compressed-tensors, transformers builds Llama-4 with a module for each expert, and drops
     * the stacks as unexpected keys. */
    if (output.keeps_stacks && plan->options->format == FORMAT_COMPRESSED_TENSORS &&
        config_is_family(config, LIST("llama4*")))
        report_warning(reporter, "load the output only with vLLM: transformers will leave out "
                                 "Llama-4's stacks of experts, and give wrong results");
    return output;
}

void expert_output_free(struct expert_output *output)
{
    table_free(&output->joined_biases);
}

bool keeps_stack_of(const struct expert_output *output, const struct linear *linear)
{
    return linear->role == ROLE_EXPERT_STACK ||
           (output->keeps_stacks && linear->whole->shape.rank == 3);
}

bool is_joined(const struct expert_output *output, const struct linear *linear)
{
    return output->form != EXPERTS_APART && !keeps_stack_of(output, linear) &&
           part_of(linear) < STACK_PARTS;
}

static const struct planned_linear *find_member(const struct plan *plan,
                                                const struct linear *beside, uint64_t expert,
                                                enum expert_part part)
{
    struct module_name name;

    snprintf(name.text, sizeof name.text, "%.*s.%" PRIu64 ".%s", (int)experts_prefix(beside->name),
             beside->name, expert, expert_part_names[part]);
    return plan_linear(plan, name.text);
}

static int lacks_member(const struct linear *beside, uint64_t expert, enum expert_part part,
                        struct error *err)
{
    return refuse(err,
                  "%s: %s cannot be joined with the %s of expert %" PRIu64
                  ", which is missing or unlike it; check that every shard is there",
                  beside->whole->data->file->path, beside->name, expert_part_names[part], expert);
}

static bool are_alike(const struct plan *plan, const struct planned_linear *a,
                      const struct planned_linear *b)
{
    const struct tensor *bias = bias_of(plan, b->linear);

    return a->linear->rows == b->linear->rows && a->linear->cols == b->linear->cols &&
           a->scheme == b->scheme && !bias_of(plan, a->linear) == !bias &&
           (!bias || shape_elements(bias->shape) == b->linear->rows);
}

static int find_members(struct members *members, const struct plan *plan,
                        const struct planned_linear *first, uint64_t expert, uint64_t end,
                        struct error *err)
{
    enum expert_part first_part = part_of(first->linear);

    for (; expert < end; expert++) {
        for (enum expert_part part = first_part; part < first_part + members->per_expert; part++) {
            const struct planned_linear *member = find_member(plan, first->linear, expert, part);
            if (!member || !are_alike(plan, first, member))
                return lacks_member(first->linear, expert, part, err);
            array_push(&members->linears, member);
        }
    }
    return 0;
}

static struct piece weight_part(const struct plan *plan, const struct planned_linear *planned)
{
    const struct linear *linear = planned->linear;
    struct piece part = { .name = linear->name,
                          .recipe = planned->scheme ? RECIPE_QUANTIZE : RECIPE_CAST,
                          .dtype = planned->scheme ? DTYPE_I8 : plan->dtype,
                          .tensor = linear->tensor,
                          .first_row = linear->first_row,
                          .fold = fold_of(planned),
                          .encoding = planned->scheme ? &planned->scheme->weights : NULL };

    plan_choose_values(plan, &part, weight_name_of(linear->name).text);
    return part;
}

static struct piece bias_part(const struct plan *plan, const struct planned_linear *planned)
{
    const struct tensor *bias = bias_of(plan, planned->linear);
    struct piece part = { .name = bias->name,
                          .recipe = RECIPE_CAST,
                          .dtype = plan->dtype,
                          .tensor = bias,
                          .fold = table_get(&plan->vector_folds, bias->name) };

    plan_choose_values(plan, &part, bias->name);
    return part;
}

/* Pushes the members' weights as one tensor, or their biases. */
static void add_join(struct plan *plan, const struct expert_output *output,
                     const struct members *members, const char *name, bool is_bias)
{
    const struct linear *first = members->linears.items[0]->linear;
    size_t count = members->linears.count;
    struct piece *parts = arena_allocate(&plan->arena, count, sizeof *parts);
    struct join join = { parts,
                         count,
                         members->per_expert,
                         first->rows,
                         is_bias ? 1 : first->cols,
                         output->layout->is_transposed,
                         output->layout->is_interleaved };
    uint64_t rows = join.per_slab * join.rows;
    bool swaps = join.is_transposed && !is_bias;
    uint64_t dims[] = { count / join.per_slab, swaps ? join.cols : rows, swaps ? rows : join.cols };
    int first_axis = output->form == EXPERTS_IN_SLABS;

    for (size_t i = 0; i < count; i++)
        parts[i] = (is_bias ? bias_part : weight_part)(plan, members->linears.items[i]);
    plan->widest_row = MAX(plan->widest_row, join.cols);
    array_push(&plan->tensors,
               (struct piece){
                   .name = name,
                   .shape = shape_make(&plan->arena, 3 - first_axis - is_bias, dims + first_axis),
                   .dtype = parts->dtype,
                   .recipe = RECIPE_JOIN,
                   .join = arena_copy(&plan->arena, &join, sizeof join),
                   .encoding = parts->encoding,
                   .origin = first->whole->data->file });
}

static void add_slab(struct plan *plan, const struct expert_output *output,
                     const struct members *members)
{
    const struct planned_linear *first = members->linears.items[0];
    const char *stack = output->layout->stacks[part_of(first->linear)];
    struct arena *arena = &plan->arena;
    const char *module = sibling_of(first->linear->name, last_part(stack, '.'), arena);

    add_join(plan, output, members, arena_printf(arena, "%s.weight", module), false);
    if (first->scheme)
        format_add_companion(plan, first, "weight_scale", RECIPE_ROW_SCALES, plan->dtype,
                             SHAPE(arena, 1, members->per_expert * first->linear->rows))
            ->name = arena_printf(arena, "%s.weight_scale", module);
    if (bias_of(plan, first->linear))
        add_join(plan, output, members, arena_printf(arena, "%s.bias", module), true);
}

static void add_stack(struct plan *plan, const struct expert_output *output,
                      const struct members *members)
{
    const struct linear *first = members->linears.items[0]->linear;
    int mixture = (int)(experts_prefix(first->name) - strlen(".experts"));
    const char *name = arena_printf(&plan->arena, "%.*s%s", mixture, first->name,
                                    output->layout->stacks[part_of(first)]);

    add_join(plan, output, members, name, false);
    if (output->layout->has_biases && bias_of(plan, first))
        add_join(plan, output, members, arena_printf(&plan->arena, "%s_bias", name), true);
}

static uint64_t count_experts(const struct plan *plan, const struct linear *beside)
{
    uint64_t count = 0;

    while (find_member(plan, beside, count, STACK_GATE) ||
           find_member(plan, beside, count, STACK_DOWN))
        count++;
    return count;
}

int add_joined(struct plan *plan, const struct expert_output *output,
               const struct planned_linear *planned, struct error *err)
{
    const struct linear *linear = planned->linear;
    enum expert_part part = part_of(linear);
    uint64_t expert = strtoull(linear->name + experts_prefix(linear->name) + 1, NULL, 10);
    bool is_fused = part != STACK_DOWN && fuses_gate_and_up(output->layout);
    bool is_slab = output->form == EXPERTS_IN_SLABS;
    struct members members = { .per_expert = is_fused ? 2 : 1 };

    /* Each linear checks the one before it in its tensor, so that none is lost behind a gap. */
    if (is_fused && part == STACK_UP)
        return find_member(plan, linear, expert, STACK_GATE)
                   ? 0
                   : lacks_member(linear, expert, STACK_GATE, err);
    if (!is_slab && expert)
        return find_member(plan, linear, expert - 1, part)
                   ? 0
                   : lacks_member(linear, expert - 1, part, err);

    uint64_t end = is_slab ? expert + 1 : count_experts(plan, linear);
    int status = find_members(&members, plan, planned, expert, MAX(end, expert + 1), err);
    if (!status && members.linears.count)
        (is_slab ? add_slab : add_stack)(plan, output, &members);
    free(members.linears.items);
    return status;
}
