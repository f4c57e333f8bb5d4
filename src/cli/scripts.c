#include "src/cli/scripts.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "formats/config.h"
#include "src/cli/values.h"

/* More than any of msModelSlim's text files has: the scripts use every record. */
#define ALL_SAMPLES "128"

enum setting {
    SOURCE,
    DESTINATION,
    SCHEME,
    FORMAT,
    METHOD,
    NO_SMOOTHING,
    ROTATION,
    TEXT,
    SECOND_TEXT,
    SHARD_GIB,
    INPUT_BITS,
    WEIGHT_BITS,
    GROUP_SIZE,
    SPARSITY,
    CACHE,
    PREDICTOR,
    INLINE_TEXT,
    FLOAT_NAMES,
    SETTING_COUNT
};

enum action {
    SET,        /* the setting to the flag's value, or to `text` if there is one */
    SET_IF,     /* the setting to `text`, if the value is True */
    REPEAT,     /* our flag `text` for each value; the setting gets the last */
    IGNORE,     /* for the reason in `text` */
    ACCEPT_ONLY /* the value `text`, which is the script's default */
};

enum arity { ONE_VALUE, NO_VALUE, BOOLEAN /* True or False, or bare */, MANY_VALUES };

#define NO_DEVICE "requant runs on the CPU"
#define OWN_SEARCH "requant chooses the scales and the outliers by its own search"
#define FROM_FILES "requant reads that from the model's files"

static const struct script_flag {
    const char *name;
    enum arity arity;
    enum action action;
    const char *text;
    enum setting setting;
    bool is_for_convert;
} script_flags[] = {
    { "--input-fp8-hf-path", ONE_VALUE, SET, .setting = SOURCE, .is_for_convert = true },
    { "--output-bf16-hf-path", ONE_VALUE, SET, .setting = DESTINATION, .is_for_convert = true },

    { "--model_path", ONE_VALUE, SET, .setting = SOURCE },
    { "--save_path", ONE_VALUE, SET, .setting = DESTINATION },
    { "--save_directory", ONE_VALUE, SET, .setting = DESTINATION },
    { "--a_bit", ONE_VALUE, SET, .setting = INPUT_BITS },
    { "--w_bit", ONE_VALUE, SET, .setting = WEIGHT_BITS },
    { "--group_size", ONE_VALUE, SET, .setting = GROUP_SIZE },
    { "--co_sparse", BOOLEAN, SET_IF, "--co_sparse", .setting = SPARSITY },
    { "--is_lowbit", BOOLEAN, SET_IF, "--is_lowbit", .setting = SPARSITY },
    { "--use_sigma", BOOLEAN, SET_IF, "--use_sigma", .setting = SPARSITY },
    { "--use_kvcache_quant", BOOLEAN, SET_IF, "int8", .setting = CACHE },
    { "--is_dynamic", BOOLEAN, SET_IF, "w8a8", .setting = SCHEME },
    { "--dynamic", NO_VALUE, SET, "w8a8", .setting = SCHEME },
    { "--mindie_format", BOOLEAN, SET_IF, "ascend-legacy", .setting = FORMAT },
    { "--anti_method", ONE_VALUE, SET, .setting = METHOD },
    { "--disable_anti", NO_VALUE, SET, .setting = NO_SMOOTHING },
    { "--rot", NO_VALUE, SET, .setting = ROTATION },
    { "--calib_file", ONE_VALUE, SET, .setting = TEXT },
    { "--calib_dataset", ONE_VALUE, SET, .setting = TEXT },
    { "--anti_calib_file", ONE_VALUE, SET, .setting = SECOND_TEXT },
    { "--anti_dataset", ONE_VALUE, SET, .setting = SECOND_TEXT },
    { "--part_file_size", ONE_VALUE, SET, .setting = SHARD_GIB },
    { "--quant_mtp", ONE_VALUE, SET, .setting = PREDICTOR },
    { "--calib_texts", MANY_VALUES, REPEAT, "--calib-text", .setting = INLINE_TEXT },
    { "--disable_names", MANY_VALUES, REPEAT, "--skip", .setting = FLOAT_NAMES },

    { "--device_type", ONE_VALUE, IGNORE, .text = NO_DEVICE },
    { "--batch_size", ONE_VALUE, IGNORE, .text = NO_DEVICE },
    { "--tp_size", ONE_VALUE, IGNORE, .text = "the output suits any number of devices" },
    { "--trust_remote_code", BOOLEAN, IGNORE, .text = "requant runs no code of the model's" },
    { "--from_fp8", NO_VALUE, IGNORE, .text = FROM_FILES },
    { "--from_bf16", NO_VALUE, IGNORE, .text = FROM_FILES },
    { "--model_type", ONE_VALUE, IGNORE, .text = FROM_FILES },
    { "--model_name", ONE_VALUE, IGNORE, .text = FROM_FILES },
    { "--tokenizer_args", ONE_VALUE, IGNORE, .text = "samples are not padded" },
    { "--input_ids_name", ONE_VALUE, IGNORE, .text = "it names a Python argument" },
    { "--attention_mask_name", ONE_VALUE, IGNORE, .text = "it names a Python argument" },
    { "--mm_tensor", BOOLEAN, IGNORE, .text = "the script ignores it too" },
    { "--fraction", ONE_VALUE, IGNORE, .text = OWN_SEARCH },
    { "--sigma_factor", ONE_VALUE, IGNORE, .text = OWN_SEARCH },
    { "--open_outlier", BOOLEAN, IGNORE, .text = OWN_SEARCH },
    { "--fa_amp", ONE_VALUE, IGNORE, .text = "it applies only to quantized attention" },

    { "--w_sym", BOOLEAN, ACCEPT_ONLY, .text = "True" },
    { "--w_method", ONE_VALUE, ACCEPT_ONLY, .text = "MinMax" },
    { "--act_method", ONE_VALUE, ACCEPT_ONLY, .text = "1" },
    { "--disable_level", ONE_VALUE, ACCEPT_ONLY, .text = "L0" },
    { "--disable_threshold", ONE_VALUE, ACCEPT_ONLY, .text = "0" },
    { "--disable_last_linear", BOOLEAN, ACCEPT_ONLY, .text = "True" },
    { "--layer_count", ONE_VALUE, ACCEPT_ONLY, .text = "0" },
    { "--do_smooth", BOOLEAN, ACCEPT_ONLY, .text = "False" },
    { "--use_reduce_quant", BOOLEAN, ACCEPT_ONLY, .text = "False" },
    { "--use_fa_quant", BOOLEAN, ACCEPT_ONLY, .text = "False" },
    { "--fa_quant", BOOLEAN, ACCEPT_ONLY, .text = "False" },
    { "--pdmix", BOOLEAN, ACCEPT_ONLY, .text = "False" },
};

typedef ARRAY(const char *) word_list;

struct translation {
    const char *command;
    struct arena *arena;
    struct reporter *reporter;
    struct error *err;
    const char *settings[SETTING_COUNT];
    bool is_dense_script; /* quant_qwen.py or quantifier.py */
    bool is_not_quantifier;
    word_list made; /* from the settings */
    word_list rest; /* our own words, which come last and so win */
};

static const struct script_flag *find_script_flag(const char *word)
{
    for (const struct script_flag *flag = script_flags;
         flag < script_flags + COUNT_OF(script_flags); flag++)
        if (is_flag_named(word, flag->name))
            return flag;
    return NULL;
}

void offer_script_flags(struct suggestion *suggestion)
{
    for (size_t i = 0; i < COUNT_OF(script_flags); i++)
        suggestion_offer(suggestion, script_flags[i].name, script_flags[i].name);
}

static bool is_boolean(const char *word)
{
    return !strcasecmp(word, "True") || !strcasecmp(word, "False");
}

static bool is_unset(const char *value)
{
    return !value || !*value || !strcasecmp(value, "None");
}

static void add_flag(word_list *words, const char *flag, const char *value)
{
    array_push(words, flag);
    array_push(words, value);
}

static int apply(struct translation *job, const struct script_flag *flag, const char *value)
{
    if (flag->arity == BOOLEAN && !is_boolean(value))
        return refuse(job->err, "%s: '%s' is not True or False", flag->name, value);
    if (flag->action == ACCEPT_ONLY && strcasecmp(value, flag->text) != 0)
        return refuse(job->err,
                      "%s %s is not implemented, and the result would differ without it; if %s %s "
                      "will do, leave it out",
                      flag->name, value, flag->name, flag->text);
    if (flag->action == IGNORE)
        report_note(job->reporter, "%s has no effect: %s", flag->name, flag->text);
    else if (flag->action == REPEAT)
        job->settings[flag->setting] = value;
    else if (flag->action == SET || (flag->action == SET_IF && !strcasecmp(value, "True")))
        job->settings[flag->setting] = flag->text ? flag->text : value;
    /* The head is always float, and may be tied. */
    if (flag->action == REPEAT && !(flag->setting == FLOAT_NAMES && text_is(value, "lm_head")))
        add_flag(&job->rest, flag->text, value);
    return 0;
}

static bool is_value(const char *word)
{
    return word && !starts_with(word, "--");
}

/* quant_qwen.py and quantifier.py share most flags, but not their defaults. */
static void recognise_script(struct translation *job, const char *name, bool has_value)
{
    static const char *const not_quantifiers[] = {
        "--model_type",        "--model_name", "--anti_calib_file",
        "--disable_threshold", "--pdmix",      "--layer_count",
        "--mindie_format",     "--w_method",   NULL
    };

    job->is_dense_script |= text_is(name, "--save_directory");
    job->is_not_quantifier |=
        matches_any(name, not_quantifiers) || (has_value && text_is(name, "--trust_remote_code"));
}

/* Returns how many words it took, or -1. */
static int take_flag(struct translation *job, const struct script_flag *flag, char **words)
{
    const char *equals = strchr(*words, '=');
    int taken = 1;

    if (flag->is_for_convert != text_is(job->command, "convert"))
        return refuse(job->err, "%s is a flag of `requant %s`", flag->name,
                      flag->is_for_convert ? "convert" : "quantize");
    recognise_script(job, flag->name, equals || is_value(words[1]));
    if (equals && flag->arity == NO_VALUE)
        return refuse(job->err, "%s takes no value", flag->name);
    if (equals)
        return apply(job, flag, equals + 1) ? -1 : 1;
    if (flag->arity == NO_VALUE || (flag->arity == BOOLEAN && !is_value(words[1])))
        return apply(job, flag, "True") ? -1 : 1;
    if (!is_value(words[1]))
        return refuse(job->err, "%s needs a value", flag->name);
    do {
        if (apply(job, flag, words[taken++]))
            return -1;
    } while (flag->arity == MANY_VALUES && is_value(words[taken]));
    return taken;
}

/* The scripts are static unless told otherwise. Their 4-bit static scheme is the sparse one. */
static const char *scheme_of(const struct translation *job)
{
    bool is_4_bit = text_is(job->settings[WEIGHT_BITS], "4"), is_dynamic = job->settings[SCHEME];

    if (text_is(job->settings[INPUT_BITS], "16"))
        return is_4_bit ? "w4a16" : "w8a16";
    if (is_4_bit)
        return job->settings[SPARSITY] && !is_dynamic ? "w8a8s" : "w4a8";
    return is_dynamic ? job->settings[SCHEME] : "w8a8-static";
}

static void add_group_size(struct translation *job)
{
    const char *size = job->settings[GROUP_SIZE];

    if (size && text_is(scheme_of(job), "w4a16") && !matches_any(size, LIST("0", "-1")))
        add_flag(&job->made, "--group-size", size);
    else if (size)
        report_note(job->reporter, "--group_size has no effect: requant writes %s %s",
                    scheme_of(job),
                    text_is(scheme_of(job), "w4a16") ? "in groups" : "with one scale a row");
}

static int add_scheme(struct translation *job)
{
    const char *input_bits = job->settings[INPUT_BITS], *weight_bits = job->settings[WEIGHT_BITS],
               *format = job->settings[FORMAT];

    if (input_bits && !matches_any(input_bits, LIST("8", "16")))
        return refuse(job->err, "--a_bit %s is not implemented; use 8 or 16", input_bits);
    if (weight_bits && !matches_any(weight_bits, LIST("4", "8")))
        return refuse(job->err, "--w_bit %s is not implemented; use 4 or 8", weight_bits);
    if (job->settings[SPARSITY] && !text_is(weight_bits, "4"))
        return refuse(job->err,
                      "%s True is implemented only with --w_bit 4; add that, or leave it out",
                      job->settings[SPARSITY]);
    add_flag(&job->made, "--scheme", scheme_of(job));
    add_flag(&job->made, "--format", format ? format : "ascend");
    add_group_size(job);
    if (job->settings[CACHE])
        add_flag(&job->made, "--kv-cache", job->settings[CACHE]);
    return 0;
}

static int add_method(struct translation *job)
{
    const char *method = job->settings[NO_SMOOTHING] ? "" : job->settings[METHOD];

    if (!is_unset(method) && !matches_any(method, LIST("m[1-6]")))
        return refuse(job->err, "--anti_method: '%s' is not one of m1 to m6", method);
    if (!is_unset(method))
        report_note(job->reporter,
                    "--anti_method %s: requant searches for the smoothing that suits each layer",
                    method);
    if (job->settings[ROTATION] || method)
        add_flag(&job->made, "--method",
                 job->settings[ROTATION] ? "best"
                 : is_unset(method)      ? "rtn"
                                         : "smooth");
    return 0;
}

static void add_text(struct translation *job)
{
    const char *text = job->settings[TEXT], *second = job->settings[SECOND_TEXT];

    if (!is_unset(text) && !is_unset(second))
        report_note(job->reporter, "%s is not used: one text serves for smoothing and for scales",
                    second);
    text = is_unset(text) ? second : text;
    if (!is_unset(text))
        add_flag(&job->made, "--calib", text);
    if (!is_unset(text) || job->settings[INLINE_TEXT])
        add_flag(&job->made, "--samples", ALL_SAMPLES);
}

static void add_float_layers(struct translation *job)
{
    if (!job->is_dense_script || job->settings[FLOAT_NAMES] || text_is(scheme_of(job), "w4a16"))
        return;
    if (job->is_not_quantifier)
        add_flag(&job->made, "--skip", "*.mlp.down_proj");
    else
        report_note(job->reporter, "these flags suit both quantifier.py and quant_qwen.py; to keep "
                                   "every down_proj float, as the latter does, add --skip "
                                   "'*.mlp.down_proj'");
}

static int add_predictor(struct translation *job)
{
    const char *choice = job->settings[PREDICTOR], *source = job->settings[SOURCE];
    struct error ignored = { 0 }; /* the job will report a bad config */

    if (choice && !matches_any(choice, LIST("none", "mix", "float")))
        return refuse(job->err, "--quant_mtp: '%s' is not one of none, mix, float", choice);
    if (text_is(choice, "none"))
        report_note(
            job->reporter,
            "--quant_mtp none: the prediction layer is kept; a server loads it only when asked to");
    if (!text_is(choice, "float"))
        return 0;
    if (!source)
        return refuse(job->err, "--quant_mtp float needs --model_path");
    json_object *config = json_load(arena_printf(job->arena, "%s/" CONFIG_NAME, source), &ignored);
    add_flag(&job->made, "--skip",
             arena_printf(job->arena, "model.layers.%d.*",
                          (int)json_integer(config, "num_hidden_layers", 0)));
    json_object_put(config);
    return 0;
}

static int add_settings(struct translation *job)
{
    const char *gib = job->settings[SHARD_GIB];

    if (!job->settings[SOURCE] && job->settings[DESTINATION])
        return refuse(job->err,
                      "the output is given by a script's flag, so the source must be too");
    for (enum setting path = SOURCE; path <= DESTINATION; path++)
        if (job->settings[path])
            array_push(&job->made, job->settings[path]);
    if (text_is(job->command, "convert")) {
        add_flag(&job->made, "--dtype", "bf16");
        return 0;
    }
    if (add_scheme(job) || add_method(job) || add_predictor(job))
        return -1;
    add_text(job);
    add_float_layers(job);
    if (!is_unset(gib) && !text_is(gib, "0"))
        add_flag(&job->made, "--max-shard-size", arena_printf(job->arena, "%sG", gib));
    return 0;
}

static char **finish(struct translation *job)
{
    struct text_stream line;

    for (size_t i = 0; i < job->rest.count; i++)
        array_push(&job->made, job->rest.items[i]);
    fprintf(text_stream_open(&line), "requant %s", job->command);
    for (size_t i = 0; i < job->made.count; i++)
        fprintf(line.file, " %s", shell_quoted(job->made.items[i], job->arena));
    job->reporter->message(job->reporter, REPORT_NOTE,
                           arena_printf(job->arena, "in requant's own spelling: %s",
                                        text_stream_close(&line, job->arena)));
    array_push(&job->made, NULL);
    return arena_copy(job->arena, job->made.items, job->made.count * sizeof(char *));
}

char **translate_script_flags(const char *command, char **words, struct arena *arena,
                              struct reporter *reporter, struct error *err)
{
    struct translation job = {
        .command = command, .arena = arena, .reporter = reporter, .err = err
    };
    bool has_script_flag = false, has_script_setting = false, flags_ended = false;
    int taken = 1;

    for (char **word = words; taken > 0 && *word; word += MAX(taken, 0)) {
        const struct script_flag *flag = flags_ended ? NULL : find_script_flag(*word);
        flags_ended |= text_is(*word, "--");
        has_script_flag |= flag != NULL;
        has_script_setting |= flag && flag->action != IGNORE;
        taken = flag ? take_flag(&job, flag, word) : 1;
        if (!flag)
            array_push(&job.rest, *word);
    }
    if (has_script_flag && !has_script_setting && taken > 0)
        report_warning(reporter, "a flag of msModelSlim's scripts brings their defaults, --scheme "
                                 "w8a8-static and --format ascend; leave it out for requant's own");
    if (has_script_flag)
        words = taken < 0 || add_settings(&job) ? NULL : finish(&job);
    free(job.made.items);
    free(job.rest.items);
    return words;
}
