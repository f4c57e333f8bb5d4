#include "src/verify/files.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "formats/config.h"
#include "formats/dialects/ascend.h"
#include "formats/download.h"
#include "formats/json.h"
#include "formats/shards.h"

#define MINDIE_PATH_CHARACTERS "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_./-"
#define MINDIE_JSON_BYTES (100 * MIB)
enum { MINDIE_ENTRIES = 1024, MINDIE_CONFIG_MODE = 0640 };

void check_mindie_path(const char *folder, const struct target *target, struct findings *findings)
{
    struct arena arena = { 0 };
    const char *existing = nearest_existing(folder, &arena);
    const char *rest = folder + (starts_with(folder, existing) ? strlen(existing) : 0);
    char resolved[PATH_MAX];
    const char *path =
        arena_printf(&arena, "%s%s%s", realpath(existing, resolved) ? resolved : existing,
                     *rest && *rest != '/' ? "/" : "", rest);

    /* A user who has not named MindIE may have another server, or may move the folder. */
    if (path[strspn(path, MINDIE_PATH_CHARACTERS)])
        findings_add(findings, target->is_engine_implied ? FINDING_DOUBT : FINDING_PROBLEM,
                     "%s: MindIE refuses a path with characters other than 0-9, A-Z, a-z and _./- "
                     "; use another folder name",
                     path);
    arena_free(&arena);
}

void check_mindie_entries(size_t count, struct findings *findings)
{
    if (count > MINDIE_ENTRIES)
        problem(findings,
                "the folder has %zu entries, and MindIE lists at most %d; use a larger "
                "--max-shard-size",
                count, MINDIE_ENTRIES);
}

void check_mindie_size(const char *name, uint64_t size, struct findings *findings)
{
    if (ends_with(name, ".json") && size > MINDIE_JSON_BYTES)
        problem(findings, "%s is %s, and MindIE reads at most 100 MiB of JSON; use another engine",
                name, size_text(size).text);
}

static void check_mindie_file(const char *path, struct findings *findings)
{
    bool is_config = text_is(last_part(path, '/'), CONFIG_NAME);
    struct stat status;

    if (is_config && lstat(path, &status) == 0 && S_ISLNK(status.st_mode))
        problem(findings, "%s is a link, which the MindIE service refuses; replace it with a copy",
                path);
    if (stat(path, &status))
        return;
    unsigned mode = status.st_mode & 0777;
    if (is_config && (mode & ~MINDIE_CONFIG_MODE))
        problem(findings, "%s has mode %o, and the MindIE service allows at most 640; chmod 640 it",
                path, mode);
    else if (mode & S_IWOTH)
        problem(findings, "%s has mode %o, and MindIE refuses what anyone may write; chmod o-w it",
                path, mode);
    check_mindie_size(path, status.st_size, findings);
}

static bool is_shard(const struct shard_set *shards, const char *name)
{
    for (size_t i = 0; i < shards->count; i++)
        if (text_is(shards->shards[i].name, name))
            return true;
    return false;
}

/* MindIE opens every safetensors file, and so does vLLM unless the index has the usual name. */
static void check_stray(const char *name, bool has_usual_index, const struct target *target,
                        struct findings *findings)
{
    bool is_opened = target->engine == ENGINE_MINDIE || !has_usual_index;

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

void check_files(const char *folder, const struct shard_set *shards, const struct target *target,
                 struct findings *findings)
{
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
        if (target->engine == ENGINE_MINDIE)
            check_mindie_file(arena_printf(&arena, "%s/%s", folder, name), findings);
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
    if (target->engine == ENGINE_MINDIE) {
        check_mindie_file(folder, findings);
        check_mindie_path(folder, target, findings);
        check_mindie_entries(count, findings);
    }
    arena_free(&arena);
}
