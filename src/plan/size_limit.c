#include "src/plan/size_limit.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/policy/raises.h"

/* How often unspent bytes are offered again. Each time costs a plan. */
enum { MOST_OFFERS = 3 };

static int measure(const struct plan_inputs *inputs, uint64_t *bytes, struct error *err)
{
    struct plan *plan = plan_make(inputs, &silent_reporter, err);

    if (!plan)
        return -1;
    *bytes = plan_shard_bytes(plan);
    plan_free(plan);
    return 0;
}

static int refuse_size(const struct policy *floor, uint64_t least, struct error *err)
{
    const struct plan_options *options = floor->options;

    return refuse(err,
                  "--max-size %s is too small: with --scheme %s the least is %" PRIu64
                  " bytes (%s); give at least that%s",
                  size_text(options->max_size).text, options->scheme->name, least,
                  size_text(least).text,
                  has_codes(options->scheme, CODE_INT4)
                      ? ", or use more devices"
                      : ", or start from 4 bits with --scheme w4a8 or w4a16");
}

static void drop_raises(struct plan_options *options)
{
    free(options->raises.items);
    options->raises = (raise_list){ 0 };
}

/* The raises know their bytes only roughly, so a plan has the last word. They may count too many,
 * since W4A8 has tensors that W8A8 lacks; what they spent only in their count is offered again. */
static int fill_size(struct plan_options *options, const struct plan_inputs *inputs,
                     const struct policy *floor, const struct table *sensitivities,
                     struct arena *arena, struct error *err)
{
    uint64_t limit = options->max_size, bytes, cut = 0;

    if (measure(inputs, &bytes, err))
        return -1;
    if (bytes > limit)
        return refuse_size(floor, bytes, err);
    uint64_t spare = limit - bytes;
    for (int round = 0;; round++) {
        uint64_t unspent = spare;
        options->raises = raises_within(floor, sensitivities, &unspent, arena);
        if (measure(inputs, &bytes, err))
            return -1;
        bool is_overcounted = round < MOST_OFFERS && !cut && bytes + unspent < limit;
        if (bytes <= limit && !is_overcounted)
            return 0;
        drop_raises(options);
        if (is_overcounted) {
            spare += limit - bytes - unspent;
            continue;
        }
        if (!spare)
            return 0;
        cut = MAX(2 * cut, bytes - limit);
        spare -= MIN(cut, spare);
    }
}

int settle_raises(struct plan_options *options, struct plan_inputs inputs,
                  const struct table *sensitivities, struct arena *arena, struct error *err)
{
    int status = 0;

    drop_raises(options);
    if (!options->max_size && !sensitivities)
        return 0;
    struct policy *floor = policy_make(options, inputs.source, &silent_reporter, err);
    if (!floor)
        return -1;
    inputs.statistics = NULL;
    inputs.encoded = NULL;
    inputs.awaits_statistics = true;
    if (options->max_size)
        status = fill_size(options, &inputs, floor, sensitivities, arena, err);
    else
        options->raises = raises_by_default(floor, sensitivities, arena);
    policy_free(floor);
    return status;
}

int check_size_limit(const struct plan *plan, struct error *err)
{
    uint64_t limit = plan->options->max_size, bytes = plan_shard_bytes(plan);

    if (!limit || bytes <= limit)
        return 0;
    return refuse(err,
                  "%s: layers that calibration does not reach stay float, which makes %" PRIu64
                  " bytes, over --max-size; use --scheme w8a8, or --skip those layers",
                  plan->source->path, bytes);
}
