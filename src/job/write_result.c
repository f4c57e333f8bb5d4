#include "src/job/write_result.h"

#include <stdlib.h>

static void add_to_tally(struct linear_tally *tally, const struct linear *linear)
{
    tally->linears++;
    tally->parameters += linear->rows * linear->cols;
}

void write_result_describe(struct write_result *result, const struct plan *plan, size_t side_files)
{
    write_result_free(result);
    *result =
        (struct write_result){ .workers = result->workers, .memory_bytes = result->memory_bytes };
    result->dtype = plan->dtype;
    result->method = plan->options->method;
    result->format = plan->options->format;
    result->cache_code = plan->options->cache_code;
    result->group_size = plan->policy->group_size;
    result->target = plan->options->target;
    result->input_bytes = checkpoint_bytes(plan->source);
    result->output_bytes = plan->tensor_bytes;
    result->disk_bytes = plan_bytes(plan);
    result->shard_bytes = plan_shard_bytes(plan);
    result->tensors = plan->tensor_count;
    result->shards = plan->shard_count;
    result->side_files = side_files;
    result->parameters = checkpoint_parameters(plan->source);
    if (!plan->options->scheme)
        return;

    result->other_tensors =
        (struct linear_tally){ plan->source->tensors.count, result->parameters, NULL };
    for (size_t i = 0; i < plan->linear_count; i++) {
        const struct linear *linear = plan->linears[i].linear;
        result->other_tensors.linears -= linear->first_row == 0;
        result->other_tensors.parameters -= linear->rows * linear->cols;
        const struct scheme *scheme = plan->linears[i].scheme;
        result->by_scheme[scheme_number(scheme)].scheme = scheme;
        result->has_static |= is_static(scheme);
        add_to_tally(&result->by_scheme[scheme_number(scheme)], linear);
        if (plan->linears[i].reason == REASON_RECIPE && linear->role == ROLE_PROJECTION)
            add_to_tally(&result->float_by_recipe, linear);
        else if (!scheme)
            add_to_tally(&result->float_by_role[linear->role], linear);
        if (is_demoted(plan->linears[i].reason) && !plan->awaits_statistics)
            array_push(&result->demoted, arena_printf(&result->arena, "%s", linear->name));
    }
    for (size_t i = 0; i < plan->options->raises.count && !plan->awaits_statistics; i++) {
        struct raise *raise = array_push(&result->raised, plan->options->raises.items[i]);
        raise->group = arena_printf(&result->arena, "%s", raise->group);
    }
}

void write_result_free(struct write_result *result)
{
    free(result->demoted.items);
    free(result->raised.items);
    arena_free(&result->arena);
}
