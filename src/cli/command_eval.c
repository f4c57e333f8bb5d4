#include <inttypes.h>
#include <math.h>

#include "src/cli/commands.h"
#include "src/job/evaluate_models.h"

enum { BLOCKS_SHOWN = 5 };

/* Two classes whose logits move apart by d have a KL of at most d^2 / 8; hence the bounds for
 * scores. */
static const struct verdict {
    double below_kl, above_cosine, below_score_error;
    const char *word, *meaning;
} verdicts[] = {
    { 0.002, 0.999, 0.12, "excellent", "it answers all but exactly as the reference does" },
    { 0.02, 0.99, 0.4, "good", "differences will be hard to notice" },
    { 0.1, 0.97, 0.9, "fair",
      "expect some loss on hard tasks; calibrate, or --skip the worst layers" },
    { 1, 0.8, 2.8, "poor", "the answers have changed; calibrate, or --skip the worst layers" },
    { INFINITY, -INFINITY, INFINITY, "broken", "do not serve it; it is damaged, or another model" },
};

static bool has_vectors(const struct evaluate_result *result)
{
    return result->pooled == OUTPUT_VECTOR;
}

static bool has_scores(const struct evaluate_result *result)
{
    return result->pooled && !has_vectors(result);
}

/* By every figure that was measured. A NaN deserves none. */
static bool deserves(const struct evaluate_result *result, const struct model_result *model,
                     const struct verdict *verdict)
{
    return (!result->predicts_tokens || model->kl < verdict->below_kl) &&
           (!has_vectors(result) || model->pooled.cosine > verdict->above_cosine) &&
           (!has_scores(result) || model->pooled.score_error < verdict->below_score_error);
}

static const struct verdict *verdict_on(const struct evaluate_result *result,
                                        const struct model_result *model)
{
    size_t i = 0;

    while (i + 1 < COUNT_OF(verdicts) && !deserves(result, model, &verdicts[i]))
        i++;
    return &verdicts[i];
}

static void describe_model(json_object *out, const char *path, const struct evaluate_result *result,
                           const struct model_result *model)
{
    json_set_text(out, "path", path);
    json_set_number(out, "perplexity", model->perplexity);
    json_set_number(out, "kl", model->kl);
    json_set_number(out, "top1", model->top1);
    if (has_vectors(result)) {
        json_set_number(out, "cosine", model->pooled.cosine);
        json_set_number(out, "least_cosine", model->pooled.least_cosine);
    }
    if (has_scores(result))
        json_set_number(out, "score_error", model->pooled.score_error);
    json_set_string(out, "verdict", verdict_on(result, model)->word);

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
        describe_model(json_append_object(models), request->paths[i], result, &result->models[i]);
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

static void print_table(const struct evaluate_request *request,
                        const struct evaluate_result *result)
{
    if (result->predicts_tokens)
        printf("%10s  %9s  %7s  ", "perplexity", "KL", "top-1");
    if (has_vectors(result))
        printf("%11s  %12s  ", "mean cosine", "least cosine");
    puts(has_scores(result) ? "score error  model" : "model");
    for (size_t i = 0; i < request->count; i++) {
        const struct model_result *model = &result->models[i];
        if (result->predicts_tokens)
            printf("%10.4f  %9.6f  %6.2f%%  ", model->perplexity, model->kl, 100 * model->top1);
        if (has_vectors(result))
            printf("%11.6f  %12.6f  ", model->pooled.cosine, model->pooled.least_cosine);
        if (has_scores(result))
            printf("%11.6f  ", model->pooled.score_error);
        print_lines(stdout, "", request->paths[i]);
    }
}

static void print_report(const struct evaluate_request *request,
                         const struct evaluate_result *result)
{
    printf("%" PRIu64 " tokens in %" PRIu64 " sample%s\n\n", result->tokens, result->samples,
           plural(result->samples));
    print_table(request, result);
    for (size_t i = 1; i < request->count; i++) {
        const struct verdict *verdict = verdict_on(result, &result->models[i]);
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
        if ((result->predicts_tokens && isnan(model->perplexity + model->kl)) ||
            isnan(model->pooled.cosine + model->pooled.score_error))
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
                                        arguments->write.calibration.text,
                                        .needs_kl = arguments->write.gate.is_set };
    struct evaluate_result result = { 0 };

    if (request.needs_kl && request.count < 2)
        return refuse(err, "--max-kl needs a second folder, to compare with the first");
    int status = evaluate_models(&request, &invocation->resources, &result, err);
    if (!status) {
        json_object *out = console_begin_result(invocation->console);
        if (out)
            describe(out, &request, &result);
        else
            print_report(&request, &result);
        status = check_results(&request, &result, arguments->write.gate.most, err);
    }
    arena_free(&result.arena);
    return status;
}
