/* The planned config and description are parsed back from their text, as a loader would. */
#include "src/verify/planned.h"

#include <string.h>

#include "formats/dialects/ascend.h"
#include "formats/shards.h"
#include "src/verify/files.h"
#include "src/verify/rules.h"

static const struct planned_file *find_text(const struct plan *plan, const char *glob)
{
    for (size_t i = plan->shard_count; i < plan->files.count; i++)
        if (plan->files.items[i].pieces->recipe == RECIPE_BYTES &&
            matches_any(plan->files.items[i].name, LIST(glob)))
            return &plan->files.items[i];
    return NULL;
}

static void list_tensors(struct shard_set *stored, const struct plan *plan)
{
    for (size_t i = 0; i < plan->shard_count; i++)
        for (size_t k = 1; k < plan->files.items[i].piece_count; k++) {
            const struct piece *piece = &plan->files.items[i].pieces[k];
            array_push(&stored->tensors, (struct stored_tensor){ .name = piece->name,
                                                                 .dtype = piece->dtype,
                                                                 .shape = piece->shape });
        }
    for (size_t i = 0; i < stored->tensors.count; i++)
        table_add(&stored->by_name, stored->tensors.items[i].name, &stored->tensors.items[i]);
}

static int read_dialect(struct dialect *dialect, const struct plan *plan, json_object *config,
                        struct error *err)
{
    const struct planned_file *description = find_text(plan, ASCEND_DESCRIPTIONS);

    if (!description)
        return dialect_read(dialect, NULL, config, err);
    dialect->name = "ascend";
    dialect->path = description->name;
    return ascend_parse(dialect, description->pieces->bytes, err);
}

static void check_planned_files(const struct plan *plan, const char *folder,
                                struct findings *findings)
{
    size_t entries = 2; /* the manifest and the run folder */

    for (size_t i = 0; i < plan->files.count; i++) {
        entries += !strchr(plan->files.items[i].name, '/');
        check_mindie_size(plan->files.items[i].name, plan->files.items[i].size, findings);
    }
    check_mindie_entries(entries, findings);
    if (folder)
        check_mindie_path(folder, &plan->options->target, findings);
}

/* MindIE opens every safetensors file, and so does vLLM unless the index has the usual name. */
static void check_adapter(const struct plan *plan, struct findings *findings)
{
    if (plan->options->target.engine != ENGINE_MINDIE && text_is(plan->shard_stem, "model"))
        return;
    for (size_t i = plan->shard_count; i < plan->files.count; i++)
        if (is_adapter_file(plan->files.items[i].name) && is_shard_name(plan->files.items[i].name))
            doubt(findings,
                  "the server would take %s for a shard; move the adapter to a folder of its own "
                  "before serving",
                  plan->files.items[i].name);
}

int review_plan(const struct plan *plan, const char *folder, struct findings *findings,
                unsigned *features, struct error *err)
{
    const struct planned_file *config_file = find_text(plan, CONFIG_NAME);
    json_object *config =
        config_file ? json_parse(CONFIG_NAME, config_file->pieces->bytes, err) : NULL;
    struct dialect dialect = { 0 };
    struct shard_set stored = { 0 };

    int status = config_file && !config ? -1 : read_dialect(&dialect, plan, config, err);

    if (!status) {
        if (dialect.format || plan->options->target.engine == ENGINE_MINDIE)
            list_tensors(&stored, plan);
        *features = check_rules(&(struct folder_view){ folder, config, &dialect, &stored,
                                                       &plan->options->target, findings,
                                                       model_can_be_checked(plan->source) });
        check_adapter(plan, findings);
        if (target_serving(plan->options->target, config).engine == ENGINE_MINDIE)
            check_planned_files(plan, folder, findings);
    }
    shards_close(&stored);
    dialect_close(&dialect);
    json_object_put(config);
    return status;
}
