#include <inttypes.h>
#include <math.h>

#include "src/cli/commands.h"
#include "src/job/evaluate_models.h"

enum { BLOCKS_SHOWN = 5 };

static const struct verdict {
    double below_kl;
    const char *word, *meaning;
} verdicts[] = {
    { 0.002, "excellent", "it answers all but exactly as the reference does" },
    { 0.02, "good", "differences will be hard to notice" },
    { 0.1, "fair", "expect some loss on hard tasks; calibrate, or --skip the worst layers" },
    { 1, "poor", "the answers have changed; calibrate, or --skip the worst layers" },
    { INFINITY, "broken", "do not serve it; it is damaged, or another model" },
};

static const struct verdict *verdict_on(double kl)
{
    size_t i = 0;

    while (i + 1 < COUNT_OF(verdicts) && !(kl < verdicts[i].below_kl))
        i++;
    return &verdicts[i];
}

static void describe_model(json_object *out, const char *path, const struct model_result *model)
{
    json_set_text(out, "path", path);
    json_set_number(out, "perplexity", model->perplexity);
    json_set_number(out, "kl", model->kl);
    json_set_number(out, "top1", model->top1);
    json_set_string(out, "verdict", verdict_on(model->kl)->word);

    json_object *layers = json_set_array(out, "layers");
    for (size_t i = 0; i < model->block_count; i++) {
        json_object *layer = json_append_object(layers);
        json_set_string(layer, "name", model->blocks[i].name);
        json_set_number(layer, "error", model->blocks[i].error);
    }
}

static void describe(json_object *out, const struct evaluate_request *request,
                     const struct evaluate_result *result)
{
    json_set_count(out, "samples", result->samples);
    json_set_count(out, "tokens", result->tokens);
    json_object *models = json_set_array(out, "models");
    for (size_t i = 0; i < request->count; i++)
        describe_model(json_append_object(models), request->paths[i], &result->models[i]);
}

static void print_blocks(const struct model_result *model)
{
    if (!model->block_count) {
        puts("  Its layers cannot be compared one by one: it is rotated, or has another shape.");
        return;
    }
    if (model->blocks[0].error == 0)
        return;
    puts("  Worst layers, by error relative to their output (under 5% is usual, over 15% bad):");
    for (size_t i = 0; i < MIN(model->block_count, (size_t)BLOCKS_SHOWN); i++) {
        const struct block_error *block = &model->blocks[i];
        printf("    %-28s %6.2f%%", block->name, 100 * block->error);
        end_with_bar(fmin(block->error / model->blocks[0].error, 1));
    }
}

static void print_report(const struct evaluate_request *request,
                         const struct evaluate_result *result)
{
    printf("%" PRIu64 " tokens in %" PRIu64 " sample%s\n\n%10s  %9s  %7s  %s\n", result->tokens,
           result->samples, plural(result->samples), "perplexity", "KL", "top-1", "model");
    for (size_t i = 0; i < request->count; i++) {
        const struct model_result *model = &result->models[i];
        printf("%10.4f  %9.6f  %6.2f%%", model->perplexity, model->kl, 100 * model->top1);
        print_lines(stdout, "  ", request->paths[i]);
    }
    for (size_t i = 1; i < request->count; i++) {
        const struct verdict *verdict = verdict_on(result->models[i].kl);
        putchar('\n');
        print_lines(stdout, "", request->paths[i]);
        printf("  The result is %s: %s.\n", verdict->word, verdict->meaning);
        print_blocks(&result->models[i]);
    }
}

static int check_results(const struct evaluate_request *request,
                         const struct evaluate_result *result, double max_kl, struct error *err)
{
    for (size_t i = 0; i < request->count; i++) {
        const struct model_result *model = &result->models[i];
        if (isnan(model->perplexity) || isnan(model->kl))
            error_add(err, BLAME_SYSTEM, "%s: gives NaN; a weight or a scale is damaged",
                      request->paths[i]);
        else if (model->kl > max_kl)
            error_add(err, BLAME_SYSTEM, "%s: its KL of %g is over --max-kl %g", request->paths[i],
                      model->kl, max_kl);
    }
    return has_error(err) ? -1 : 0;
}

int command_eval(const struct invocation *invocation, struct error *err)
{
    const struct arguments *arguments = invocation->arguments;
    struct evaluate_request request = { arguments->operands.items, arguments->operands.count,
                                        arguments->write.calibration.text };
    struct evaluate_result result = { 0 };

    if (isfinite(arguments->max_kl) && request.count < 2)
        return refuse(err, "--max-kl needs a second folder, to compare with the first");
    int status = evaluate_models(&request, &invocation->resources, &result, err);
    if (!status) {
        json_object *out = console_begin_result(invocation->console);
        if (out)
            describe(out, &request, &result);
        else
            print_report(&request, &result);
        status = check_results(&request, &result, arguments->max_kl, err);
    }
    arena_free(&result.arena);
    return status;
}
