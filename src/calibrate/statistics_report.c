#include "src/calibrate/statistics_report.h"

#include <stdlib.h>

static int by_value(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

static void report_experts(const struct statistics *statistics, struct reporter *reporter)
{
    const struct model *model = statistics->model;
    float *tokens = allocate(model->inputs.count, sizeof *tokens);
    struct name_list starved = { 0 };
    size_t count = 0;
    char text[256];

    for (size_t i = 0; i < model->inputs.count; i++) {
        const char *name = model->inputs.items[i]->name;
        if (!model->inputs.items[i]->is_routed)
            continue;
        tokens[count++] = statistics->summaries[i].tokens;
        snprintf(text, sizeof text, "%.*s (%.0f)", (int)(last_part(name, '.') - 1 - name), name,
                 tokens[count - 1]);
        if (tokens[count - 1] < LEAST_EXPERT_TOKENS)
            name_list_add(&starved, text);
    }
    qsort(tokens, count, sizeof *tokens, by_value);
    if (count)
        report_note(reporter, "tokens per expert: least %.0f, median %.0f, most %.0f", tokens[0],
                    tokens[count / 2], tokens[count - 1]);
    if (starved.count)
        report_note(reporter,
                    "%zu of %zu experts saw under %d tokens, so their down_proj is rounded without "
                    "smoothing: %s",
                    starved.count, count, LEAST_EXPERT_TOKENS, starved.text);
    free(tokens);
}

/* Rounding always leaves some error, except where none could be measured. */
static void report_dead_layers(const struct statistics *statistics, struct reporter *reporter)
{
    struct name_list dead = { 0 };

    for (size_t i = 0; i < statistics->model->inputs.count; i++) {
        const struct linear_input *input = statistics->model->inputs.items[i];
        const struct input_summary *summary = &statistics->summaries[i];
        bool is_starved = input->is_routed && summary->tokens < LEAST_EXPERT_TOKENS;
        if (!is_starved && summary->plain[GOAL_DYNAMIC].error == 0)
            name_list_add(&dead, input->name);
    }
    if (dead.count)
        report_note(reporter,
                    "layers whose output is all but zero are rounded without smoothing: %s",
                    dead.text);
}

void statistics_report(const struct statistics *statistics, struct reporter *reporter)
{
    if (!statistics->checksums)
        report_note(reporter,
                    "%s: statistics of version 1 have no checksum, and record only some of the "
                    "model's settings; if in doubt, delete the file and calibrate again",
                    statistics->file->path);
    report_experts(statistics, reporter);
    report_dead_layers(statistics, reporter);
}
