#include "formats/pooling.h"

#include "base/file.h"
#include "formats/config.h"
#include "formats/tokenizer/tokenizer.h"

#define MODULES_NAME "modules.json"

static int take_whole(struct json_cursor *cursor, void *value)
{
    return json_take(cursor, JSON_MAX_TREE_BYTES, value);
}

/* The caller releases `modules`, which is NULL if there is no such file. */
static int load_modules(const struct checkpoint *checkpoint, json_object **modules,
                        struct error *err)
{
    struct arena arena = { 0 };
    const char *path =
        checkpoint->folder ? arena_printf(&arena, "%s/" MODULES_NAME, checkpoint->folder) : NULL;

    *modules = NULL;
    int status = path && path_exists(path) ? json_visit_file(path, take_whole, modules, err) : 0;
    arena_free(&arena);
    return status;
}

/* Without its package, which differs between versions. */
static const char *class_of(json_object *module)
{
    const char *type = json_string(module, "type");
    return type ? last_part(type, '.') : "without a type";
}

bool is_embedding_model(const struct checkpoint *checkpoint)
{
    struct error ignored = { 0 };
    json_object *modules;
    bool pools = false;

    load_modules(checkpoint, &modules, &ignored);
    for (size_t i = 0; i < json_length(modules); i++)
        pools |= text_is(class_of(json_element(modules, i)), "Pooling");
    json_object_put(modules);
    return pools || (table_get(&checkpoint->by_name, "embed_tokens.weight") &&
                     !table_get(&checkpoint->by_name, "lm_head.weight"));
}

/* Newer versions name the mode, and older ones have a flag for each. */
static const struct {
    const char *name, *flag;
    enum pooled_tokens tokens;
} modes[] = {
    { "lasttoken", "pooling_mode_lasttoken", POOL_LAST },
    { "cls", "pooling_mode_cls_token", POOL_FIRST },
    { "mean", "pooling_mode_mean_tokens", POOL_MEAN },
};

static int read_mode(struct pooling *pooling, json_object *config, const char *path,
                     struct error *err)
{
    size_t asked = json_member(config, "pooling_mode") != NULL, known = 0;

    for (struct lh_entry *at = json_members(config); at; at = at->next)
        asked += starts_with(lh_entry_k(at), "pooling_mode_") &&
                 json_flag(config, lh_entry_k(at), false);
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        if (text_is(json_string(config, "pooling_mode"), modes[i].name) ||
            json_flag(config, modes[i].flag, false)) {
            pooling->tokens = modes[i].tokens;
            known++;
        }
    if (asked != 1 || known != 1)
        return refuse(err,
                      "%s: its pooling mode is not just one of lasttoken, cls and mean; compare "
                      "the outputs in the server instead",
                      path);
    pooling->output = OUTPUT_VECTOR;
    return 0;
}

static int read_logit_score(struct pooling *pooling, json_object *config, const char *path,
                            struct error *err)
{
    json_object *no = json_member(config, "false_token_id");
    json_object *yes = json_member(config, "true_token_id");

    if (!is_token_id(yes) || (no && !is_token_id(no)))
        return refuse(err, "%s: needs ids in true_token_id and false_token_id; fetch it again",
                      path);
    *pooling = (struct pooling){ .output = no ? OUTPUT_MARGIN : OUTPUT_LOGITS };
    if (no)
        pooling->labels[pooling->label_count++] = json_object_get_int64(no);
    pooling->labels[pooling->label_count++] = json_object_get_int64(yes);
    return 0;
}

static int read_module(struct pooling *pooling, const char *folder, json_object *module,
                       struct reporter *reporter, struct error *err)
{
    const char *class = class_of(module), *subfolder = json_string(module, "path");
    bool is_pooling = text_is(class, "Pooling");

    /* A vector's length does not change a cosine. */
    if (matches_any(class, LIST("Transformer", "Normalize")))
        return 0;
    if (!is_pooling && !text_is(class, "LogitScore")) {
        report_warning(reporter, "%s/" MODULES_NAME ": the module %s is not run", folder, class);
        return 0;
    }
    struct arena arena = { 0 };
    const char *path =
        arena_printf(&arena, "%s/%s/" CONFIG_NAME, folder, subfolder ? subfolder : "");
    json_object *config = json_load(path, err);
    bool failed = !config || (is_pooling ? read_mode(pooling, config, path, err)
                                         : read_logit_score(pooling, config, path, err));

    json_object_put(config);
    arena_free(&arena);
    return failed ? -1 : 0;
}

static int find_labels(struct pooling *pooling, json_object *names, const char *folder,
                       struct error *err)
{
    struct arena arena = { 0 };
    struct tokenizer *tokenizer =
        tokenizer_open(arena_printf(&arena, "%s/%s", folder, tokenizer_file_in(folder)), err);
    int status = tokenizer ? 0 : -1;

    for (size_t i = 0; !status && i < json_length(names); i++) {
        const char *name = json_text(json_element(names, i));
        uint32_t id = name ? tokenizer_id(tokenizer, name) : NO_TOKEN;
        if (id == NO_TOKEN || i == MAX_LABEL_TOKENS)
            status = refuse(err,
                            "%s/" CONFIG_NAME ": classifier_from_token must list at most %d of the "
                            "tokenizer's tokens, and has %s; correct it",
                            folder, MAX_LABEL_TOKENS, json_compact(json_element(names, i)));
        else
            pooling->labels[pooling->label_count++] = id;
    }
    tokenizer_close(tokenizer);
    arena_free(&arena);
    return status;
}

/* vLLM's way to make a classifier of a model that generates. */
static int read_label_tokens(struct pooling *pooling, json_object *config, const char *folder,
                             struct error *err)
{
    json_object *names = json_member(config, "classifier_from_token");
    bool is_margin = text_is(json_string(config, "method"), "from_2_way_softmax") ||
                     json_flag(config, "is_original_qwen3_reranker", false);

    *pooling = (struct pooling){ .output = is_margin && json_length(names) == 2 ? OUTPUT_MARGIN
                                                                                : OUTPUT_LOGITS };
    return find_labels(pooling, names, folder, err);
}

int pooling_read(struct pooling *pooling, const struct checkpoint *checkpoint,
                 struct reporter *reporter, struct error *err)
{
    json_object *config = checkpoint->config, *modules;
    const char *class = json_text(json_element(json_member(config, "architectures"), 0));

    *pooling = (struct pooling){ 0 };
    if (table_get(&checkpoint->by_name, "score.weight")) {
        pooling->output = OUTPUT_SCORES;
        pooling->tokens = class && ends_with(class, "TokenClassification") ? POOL_EACH : POOL_LAST;
        return 0;
    }
    if (json_length(json_member(config, "classifier_from_token")))
        return read_label_tokens(pooling, config, checkpoint->folder, err);
    int status = load_modules(checkpoint, &modules, err);
    for (size_t i = 0; !status && i < json_length(modules); i++)
        status = read_module(pooling, checkpoint->folder, json_element(modules, i), reporter, err);
    json_object_put(modules);
    return status;
}
