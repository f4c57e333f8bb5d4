#include "src/stream/identity.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#define CALIBRATION_KEY "calibration text or statistics"
#define DEVICE_KEY "static scales for"

static void add_options(json_object *out, const struct plan *plan)
{
    const struct plan_options *options = plan->options;

    json_set_string(out, "command", options->scheme ? "quantize" : "convert");
    json_set_string(out, "dtype", torch_dtype_name(plan->dtype));
    if (options->target.engine)
        json_set_string(out, "engine", servers[options->target.engine]->name);
    if (options->max_shard_size)
        json_set_integer(out, "max-shard-size", (int64_t)options->max_shard_size);
    if (options->compresses)
        json_set_flag(out, "compress", true);
    if (!options->scheme)
        return;
    json_set_string(out, "scheme", scheme_name(options->scheme));
    json_set_string(out, "method", method_names[options->method]);
    json_set_string(out, "format", format_name(options->format));
    if (options->is_for_experts)
        json_set_string(out, "scheme beside the experts", scheme_name(options->beside_experts));
    if (plan->policy->group_size)
        json_set_count(out, "group-size", plan->policy->group_size);
    if (options->max_size)
        json_set_count(out, "max-size", options->max_size);
    if (options->cache_code)
        json_set_string(out, "kv-cache", cache_code_names[options->cache_code]);
    if (options->precision == DTYPE_BF16)
        json_set_string(out, PRECISION_OPTION, "bf16");
    if (options->calibrates_mtp)
        json_set_string(out, MTP_OPTION, MTP_CALIBRATED);
    if (plan->policy->is_repack && !options->has_scheme)
        json_set_string(out, "scheme", "as in the source");
    if (plan->policy->follows_recipe)
        json_set_string(out, "recipe", RECIPE_FOLLOWED);

    json_object *choices = options->choices.count ? json_set_array(out, "layer") : NULL;
    for (size_t i = 0; i < options->choices.count; i++) {
        json_object *choice = must(json_object_new_object());
        json_set_string(choice, "pattern", options->choices.items[i].pattern);
        json_set_string(choice, "scheme", scheme_name(options->choices.items[i].scheme));
        json_object_array_add(choices, choice);
    }
}

/* Whether the device, and not only the engine, decides what static linears become. */
static bool has_own_static_rules(const struct target *target)
{
    return !target_takes_zero_points(target) ||
           (server_of(target)->mixes_schemes && !target_mixes_schemes(target));
}

/* Whole seconds would miss a quick rewrite. */
static void add_file(json_object *out, const char *name, const struct input_file *file,
                     uint64_t header_hash)
{
    char text[128];

    snprintf(text, sizeof text, "%" PRIu64 " %lld.%09ld %016" PRIx64, file->size,
             (long long)file->modified.tv_sec, file->modified.tv_nsec, header_hash);
    json_set_string(out, name, text);
}

static void add_document(json_object *out, const char *name, json_object *document)
{
    const char *content = json_compact(document);

    json_set_string(out, name, hash_text(XXH3_64bits(content, strlen(content))).text);
}

json_object *identity_make(const struct plan *plan, const struct side_files *side,
                           uint64_t calibration)
{
    const struct checkpoint *checkpoint = plan->source;
    json_object *identity = must(json_object_new_object());

    json_set_integer(identity, "format_version", RUN_VERSION);
    json_object *options = json_set_object(identity, "options");
    add_options(options, plan);
    if (calibration)
        json_set_string(options, CALIBRATION_KEY, hash_text(calibration).text);
    if ((calibration || plan->policy->is_repack) && has_own_static_rules(&plan->options->target))
        json_set_string(options, DEVICE_KEY,
                        has_chip(&plan->options->target, HYGON_CHIPS) ? "Hygon" : "310P");

    json_object *source = json_set_object(identity, "source");
    add_document(source, CONFIG_NAME, checkpoint->config);
    add_document(source, "the quantization config", checkpoint->dialect.rules);
    for (size_t i = 0; i < checkpoint->shards.count; i++) {
        const struct shard *shard = &checkpoint->shards.shards[i];
        char number[32];
        snprintf(number, sizeof number, "shard %zu", i + 1);
        add_file(source, is_utf8(shard->name) ? shard->name : number, &shard->file,
                 shard->header.hash);
    }
    json_object *copies = json_set_object(identity, "copies");
    for (size_t i = 0; i < side->count; i++)
        add_file(copies, side->files[i].name, &side->files[i].file, 0);
    return identity;
}

static void add_change(struct name_list *changes, const char *key, json_object *old,
                       json_object *new, bool is_option)
{
    char text[256];

    if (is_option)
        snprintf(text, sizeof text, "%s was %s and is now %s", key,
                 old ? json_compact(old) : "unset", new ? json_compact(new) : "unset");
    else if (old && new)
        snprintf(text, sizeof text, "%s has changed in the source", key);
    else
        snprintf(text, sizeof text, "%s is %s in the source", key, new ? "new" : "no longer");
    name_list_add(changes, text);
}

static void add_changes(struct name_list *changes, json_object *before, json_object *now,
                        bool are_options)
{
    for (struct lh_entry *at = json_members(now); at; at = at->next) {
        json_object *old = json_member(before, lh_entry_k(at));
        if (!json_object_equal(old, lh_entry_v(at)))
            add_change(changes, lh_entry_k(at), old, lh_entry_v(at), are_options);
    }
    for (struct lh_entry *at = json_members(before); at; at = at->next)
        if (!json_member(now, lh_entry_k(at)))
            add_change(changes, lh_entry_k(at), lh_entry_v(at), NULL, are_options);
}

struct name_list identity_changes(json_object *before, json_object *now)
{
    struct name_list changes = { 0 };

    for (const char *const *key = LIST("options", "source", "copies"); *key; key++)
        add_changes(&changes, json_member(before, *key), json_member(now, *key),
                    text_is(*key, "options"));
    return changes;
}

static int64_t version_of(json_object *identity)
{
    return json_integer(identity, "format_version", 0);
}

/* Whether an earlier release wrote the identity. */
static bool identity_is_older(json_object *identity)
{
    return version_of(identity) >= 1 && version_of(identity) < RUN_VERSION;
}

/* Without statistics a shard depends on nothing but its header, which deliveries_make() compares.
 */
bool identity_can_continue(json_object *identity)
{
    bool is_calibrated = json_member(json_member(identity, "options"), CALIBRATION_KEY);

    return version_of(identity) == RUN_VERSION || (identity_is_older(identity) && !is_calibrated);
}

/* Makes an older identity's options say what the same command would now. */
static void upgrade(json_object *before, json_object *now)
{
    json_object *old = json_member(before, "options"), *new = json_member(now, "options");

    if (json_string(new, DEVICE_KEY) && json_members(old))
        json_set_string(old, DEVICE_KEY, json_string(new, DEVICE_KEY));
    /* Version 1 calibrated for FP8. */
    if (text_is(json_string(old, "scheme"), "fp8") && !json_member(new, CALIBRATION_KEY)) {
        json_set_string(old, "method", method_names[METHOD_RTN]);
        json_object_object_del(old, CALIBRATION_KEY);
    }
}

bool identity_is_older_twin(json_object *before, json_object *now)
{
    json_object *upgraded = NULL;

    if (!identity_is_older(before))
        return false;
    json_object_deep_copy(before, &upgraded, NULL);
    upgrade(must(upgraded), now);
    bool is_same = !identity_changes(upgraded, now).count;
    json_object_put(upgraded);
    return is_same;
}
