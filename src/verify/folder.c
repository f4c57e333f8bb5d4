/* Checks a stored folder, as far as that needs no tensor to be read. */
#include "formats/config.h"
#include "formats/dialects/ascend.h"
#include "formats/download.h"
#include "formats/json.h"
#include "formats/run_folder.h"
#include "formats/shards.h"
#include "src/model/model.h"
#include "src/verify/verify.h"

static bool is_shard(const struct shard_set *shards, const char *name)
{
    for (size_t i = 0; i < shards->count; i++)
        if (text_is(shards->shards[i].name, name))
            return true;
    return false;
}

/* Any server opens every safetensors file, unless the index has the usual name. */
static void check_stray(const char *name, bool has_usual_index, const struct target *target,
                        struct findings *findings)
{
    bool is_opened = server_of(target)->opens_every_shard || !has_usual_index;

    if (is_adapter_file(name) && !is_opened)
        return;
    findings_add(findings, is_opened ? FINDING_PROBLEM : FINDING_DOUBT,
                 "%s is not among the model's shards, but some loaders open it; move it away",
                 name);
}

static int skip_value(struct json_cursor *cursor, void *context)
{
    (void)context;
    return json_skip(cursor);
}

/* A server reads these as it starts. */
static void check_side_file(const char *path, struct findings *findings)
{
    char start[DOWNLOAD_PROBE_BYTES];
    struct input_file file;
    struct error err = { 0 };

    if (!input_open(&file, path, &err)) {
        size_t size = MIN(sizeof start, file.size);
        if (!input_read(&file, 0, start, size, &err) && !check_download(path, start, size, &err) &&
            ends_with(path, ".json"))
            json_visit_file(path, skip_value, NULL, &err);
    }
    input_close(&file);
    findings_take(findings, FINDING_PROBLEM, &err);
}

static void check_side_files(const char *folder, const char **names, struct findings *findings)
{
    static const char *const vocabularies[] = {
        "tokenizer.json", "tokenizer*.model*", "*tiktoken*", "vocab.*",
        "spiece.model",   "tekken.json",       NULL
    };
    static const char *const settings[] = { "tokenizer_config.json",  "special_tokens_map.json",
                                            "added_tokens.json",      "merges.txt",
                                            "chat_template.*",        "generation_config.json",
                                            "*processor_config.json", NULL };
    bool has_tokenizer = false;

    for (; *names; names++) {
        has_tokenizer |= matches_any(*names, vocabularies);
        if (matches_any(*names, vocabularies) || matches_any(*names, settings))
            check_side_file(arena_printf(&findings->arena, "%s/%s", folder, *names), findings);
    }
    if (!has_tokenizer)
        unchecked(findings, "the tokenizer: the folder has none, so a server must be given one");
}

/* `shards` is NULL if they could not be read. */
static void check_files(const char *folder, const struct shard_set *shards,
                        const struct target *target, struct findings *findings)
{
    const struct server *server = server_of(target);
    /* Files on the hub get their modes when they are downloaded. */
    bool checks_modes = server->check_mode && !(shards && shards->shards[0].file.remote);
    struct arena arena = { 0 };
    struct error err = { 0 };
    const char **names = list_folder(folder, &arena, &err);
    bool has_usual_index = path_exists(arena_printf(&arena, "%s/model" INDEX_SUFFIX, folder));
    size_t count = 0, descriptions = 0;

    findings_take(findings, FINDING_PROBLEM, &err);
    for (; names && names[count]; count++) {
        const char *name = names[count];
        descriptions += matches_any(name, LIST(ASCEND_DESCRIPTIONS));
        if (shards && name[0] != '.' && ends_with(name, ".safetensors") && !is_shard(shards, name))
            check_stray(name, has_usual_index, target, findings);
        if (checks_modes)
            server->check_mode(arena_printf(&arena, "%s/%s", folder, name), findings);
    }
    if (names)
        check_side_files(folder, names, findings);
    if (descriptions > 1)
        problem(findings,
                "%s has more than one " ASCEND_DESCRIPTIONS
                ", on which MindIE aborts; keep the one that your version reads",
                folder);
    if (descriptions && has_usual_index && !shards)
        problem(findings,
                "model" INDEX_SUFFIX
                " looks stale, copied from the source, and vLLM would follow it; remove it");
    if (checks_modes)
        server->check_mode(folder, findings);
    if (server->check_folder)
        server->check_folder(folder, count, target, findings);
    arena_free(&arena);
}

static void check_tensors(struct checkpoint *checkpoint, struct findings *findings)
{
    bool has_problems = findings->of[FINDING_PROBLEM].count;
    struct error err = { 0 };

    if (checkpoint_assemble(checkpoint, &err)) {
        /* Our own reader says again, less aptly, what the rules have found. */
        if (err.is_unsupported || !has_problems)
            findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
        unchecked(findings,
                  "whether every tensor is there and has its shape: not all of them could "
                  "be read");
        return;
    }
    if (!model_can_be_checked(checkpoint))
        unchecked(findings,
                  "whether every tensor is there and has its shape: requant does not know "
                  "this family, or config.json leaves out a size");
    model_check(checkpoint, &err);
    findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
}

/* Returns whether the shards could be opened. */
static bool check_contents(struct checkpoint *checkpoint, struct target *target,
                           struct findings *findings)
{
    struct error err = { 0 };

    /* The shards that an unfinished run lacks are not to be downloaded. */
    if (!path_exists(arena_printf(&checkpoint->arena, "%s/" CONFIG_NAME, checkpoint->folder)) &&
        check_run_finished(checkpoint->folder, &err)) {
        findings_take(findings, FINDING_PROBLEM, &err);
        return false;
    }
    if (checkpoint_read_config(checkpoint, &err) == 0 && !checkpoint->config)
        problem(findings, "%s has no " CONFIG_NAME "; copy it from the model's release",
                checkpoint->folder);
    findings_take(findings, FINDING_PROBLEM, &err);

    bool has_dialect =
        !dialect_read(&checkpoint->dialect, checkpoint->folder, checkpoint->config, &err);
    target_resolve(target, target->device ? checkpoint->dialect.format : FORMAT_NONE);
    if (err.is_unsupported)
        doubt(findings, "the quantized layers were not checked, for this reason:");
    if (!has_dialect)
        unchecked(findings, "the tensors' names, shapes and scales, and the rules of servers");
    findings_take(findings, err.is_unsupported ? FINDING_DOUBT : FINDING_PROBLEM, &err);
    if (shards_open_folder(&checkpoint->shards, checkpoint->folder, &err)) {
        findings_take(findings, FINDING_PROBLEM, &err);
        return false;
    }
    if (has_dialect) {
        unsigned features = check_rules(
            &(struct folder_view){ checkpoint->config, &checkpoint->dialect, &checkpoint->shards,
                                   target, findings, model_can_be_checked(checkpoint) });
        if (features & NEEDS_STAND_IN)
            *target = target_stand_in(*target);
        check_tensors(checkpoint, findings);
    }
    if (checkpoint->shards.shards[0].file.seekable)
        doubt(findings, "the shards are compressed; a server needs them unpacked with `zstd -d`");

    if (checkpoint->shards.misindexed.count)
        problem(findings, "the index omits or misplaces %s; write it again from the shards",
                checkpoint->shards.misindexed.text);
    if (checkpoint->shards.phantoms.count)
        doubt(findings, "the index lists %s, which no shard holds; write it again from the shards",
              checkpoint->shards.phantoms.text);
    if (checkpoint->shards.dispute)
        doubt(findings, "%s", checkpoint->shards.dispute);
    return true;
}

const struct shard_set *check_folder(struct checkpoint *checkpoint, struct target *target,
                                     struct findings *findings)
{
    const struct shard_set *shards =
        check_contents(checkpoint, target, findings) ? &checkpoint->shards : NULL;

    *target = target_serving(*target, checkpoint->config);
    check_files(checkpoint->folder, shards, target, findings);
    return shards;
}
