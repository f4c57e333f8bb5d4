/* Flags are matched whole. getopt_long() would accept abbreviations, which a later flag could
 * make ambiguous. */
#include "src/cli/arguments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/part.h"
#include "src/cli/scripts.h"
#include "src/cli/values.h"
#include "src/job/evaluate_models.h"

enum {
    MAX_THREADS = 4096,
    MAX_DEVICES = 4096,
    MAX_CONTEXT = 1 << 30,
    CALIBRATION_SAMPLES = 32,
    SAVE_SECONDS = 30,
    MAX_SAVE_SECONDS = 86400,
};

enum {
    CONVERT = 1 << COMMAND_CONVERT,
    QUANTIZE = 1 << COMMAND_QUANTIZE,
    CALIBRATE = 1 << COMMAND_CALIBRATE,
    EVAL = 1 << COMMAND_EVAL,
    VERIFY = 1 << COMMAND_VERIFY,
    FIT = 1 << COMMAND_FIT,
    CALIBRATORS = QUANTIZE | CALIBRATE,
    WRITERS = CONVERT | QUANTIZE,
    EVERY = (1 << COMMAND_COUNT) - 1,
};

/* A flag as it was given. */
struct given {
    const char *flag, *value;
    struct error *err;
};

static int set_dtype(struct arguments *out, struct given in)
{
    const char *names[] = { [DTYPE_BF16] = "bf16",
                            [DTYPE_F16] = "fp16",
                            [DTYPE_F32] = out->command == COMMAND_CONVERT ? "fp32" : NULL };
    const char *value = in.value;

    for (enum dtype dtype = DTYPE_BF16; dtype <= DTYPE_F32; dtype++)
        if (names[dtype] && text_is(value, torch_dtype_name(dtype)))
            value = names[dtype];
    int found = parse_name(in.flag, value, names, COUNT_OF(names), in.err);
    out->write.options.dtype = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

/* With `may_be_float`, "float" gives NULL. */
static int parse_scheme(struct given in, const char *name, bool may_be_float,
                        const struct scheme **scheme)
{
    const char *names[MAX_SCHEMES] = { may_be_float ? scheme_name(NULL) : NULL };

    for (const struct scheme *row = schemes; row->name; row++)
        names[scheme_number(row)] = row == scheme_named(row->name) ? row->name : NULL;
    int found = parse_name(in.flag, name, names, MAX_SCHEMES, in.err);
    *scheme = found > 0 ? &schemes[found - 1] : NULL;
    return found < 0 ? -1 : 0;
}

static int set_scheme(struct arguments *out, struct given in)
{
    return parse_scheme(in, in.value, false, &out->write.options.scheme);
}

static int set_group_size(struct arguments *out, struct given in)
{
    unsigned *size = &out->write.options.group_size;
    struct error ignored = { 0 };

    if (parse_count(in.flag, in.value, 1, UINT16_MAX, size, &ignored) || !scheme_in_groups(*size))
        return refuse(in.err, "%s: '%s' is not one of 32, 64, 128, which are what servers run",
                      in.flag, in.value);
    return 0;
}

static int set_kv_cache(struct arguments *out, struct given in)
{
    int found = parse_name(in.flag, in.value, cache_code_names, CODE_COUNT, in.err);

    out->write.options.cache_code = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

static int set_format(struct arguments *out, struct given in)
{
    const char *names[FORMAT_COUNT];

    for (enum format format = 0; format < FORMAT_COUNT; format++)
        names[format] = format_name(format);
    int found = parse_name(in.flag, in.value, names, FORMAT_COUNT, in.err);

    out->write.options.format = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

static int set_engine(struct arguments *out, struct given in)
{
    const char *names[ENGINE_COUNT];

    for (enum engine engine = 0; engine < ENGINE_COUNT; engine++)
        names[engine] = servers[engine]->name;
    int found = parse_name(in.flag, in.value, names, ENGINE_COUNT, in.err);

    out->write.options.target.engine = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

static int set_device(struct arguments *out, struct given in)
{
    return target_set_device(&out->write.options.target, in.value, in.err);
}

static int add_skip(struct arguments *out, struct given in)
{
    array_push(&out->write.options.choices, (struct choice){ in.flag, in.value, NULL });
    return 0;
}

static int add_linear(struct arguments *out, struct given in)
{
    const char *equals = strrchr(in.value, '=');

    if (!equals)
        return refuse(in.err, "%s: '%s' is not PATTERN=SCHEME, such as '*.down_proj=w8a8'", in.flag,
                      in.value);
    struct choice choice = { in.flag, arena_copy(&out->arena, in.value, equals - in.value), NULL };
    return parse_scheme(in, equals + 1, true,
                        &array_push(&out->write.options.choices, choice)->scheme);
}

/* As a line of JSON. */
static int add_text(struct arguments *out, struct given in)
{
    struct text_request *text = &out->write.calibration.text;
    struct text_stream stream;

    fputs(text->records ? text->records : "", text_stream_open(&stream));
    json_write_string(stream.file, in.value);
    fputc('\n', stream.file);
    text->records = text_stream_close(&stream, &out->arena);
    return 0;
}

static int set_max_kl(struct arguments *out, struct given in)
{
    struct kl_gate *gate = &out->write.gate;
    char *end;

    gate->is_set = true;
    gate->most = strtod(in.value, &end);
    if (*end || !isfinite(gate->most) || gate->most < 0)
        return refuse(in.err, "%s: '%s' is not a number of nats, such as 0.02", in.flag, in.value);
    return 0;
}

static int set_method(struct arguments *out, struct given in)
{
    int found = parse_name(in.flag, in.value, method_names, METHOD_COUNT, in.err);

    out->write.options.method = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

static int set_precision(struct arguments *out, struct given in)
{
    static const char *const names[] = { [DTYPE_BF16] = "bf16", [DTYPE_F32] = "fp32" };
    int found = parse_name(in.flag, in.value, names, COUNT_OF(names), in.err);

    out->write.options.precision = MAX(found, 0);
    return found < 0 ? -1 : 0;
}

struct flag {
    const char *name;
    unsigned commands;
    const char *value_name; /* NULL for a switch */
    const char *help;
    bool *is_given;

    /* One of these takes the value. */
    const char **path;
    uint64_t *size;
    struct part *part;
    struct {
        unsigned *value, least, most;
    } count;
    int (*set)(struct arguments *out, struct given in);
};

/* Every flag, bound to its place in `out`. The list ends with one that has no name. */
static const struct flag *flags_for(struct arguments *out)
{
    struct write_request *write = &out->write;
    struct text_request *text = &write->calibration.text;
    bool *has_text = &write->calibration.has_text_flags;
    const struct flag flags[] = {
        { "--scheme", QUANTIZE, "NAME",
          "w8a8: INT8 weights, INT8 activations scaled per token (default,\n"
          "unless the device or the vendor's recipe has another)\n"
          "w8a8-static: calibrated activation scales, where they are safe\n"
          "w8a16: INT8 weights, 16-bit activations\n"
          "fp8: FP8 weights and activations\n"
          "w4a8: INT4 routed experts, and the rest W8A8\n"
          "w4a16: INT4 weights in groups, 16-bit activations\n"
          "w8a8s: static W8A8 with few codes, for the 310P's compressor",
          &write->options.has_scheme, .set = set_scheme },
        { "--group-size", QUANTIZE, "N",
          "32, 64 or 128 weights to a scale, for w4a16 (default: the\n"
          "largest that suits the server and the model)",
          .set = set_group_size },
        { "--max-size", QUANTIZE, "SIZE",
          "the least error in shards of at most SIZE, such as 400G: layers\n"
          "are raised above --scheme where that helps most",
          .size = &write->options.max_size },
        { "--kv-cache", QUANTIZE | FIT, "NAME",
          "int8 (Ascend) or fp8: calibrated scales for an 8-bit KV cache", .set = set_kv_cache },
        { "--method", QUANTIZE, "NAME",
          "smooth: calibrate and smooth (default, if the model can be run)\n"
          "best: also rotate, and round by GPTQ; slower, with the least error\n"
          "rtn: only round to nearest",
          .set = set_method },
        { "--engine", WRITERS | VERIFY | FIT, "NAME",
          "vllm, sglang, vllm-ascend or mindie: obey its rules", .set = set_engine },
        { "--device", WRITERS | VERIFY | FIT, "NAME",
          "such as 310P, 910B, 800I-A2, K100_AI or A100: obey its limits", .set = set_device },
        { "--device-memory", FIT, "SIZE", "of one device, such as 32G (default: that of --device)",
          .size = &out->fit.device_memory },
        { "--count", FIT, "N", "devices that share the model (default: 1)",
          .count = { &out->fit.count, 1, MAX_DEVICES } },
        { "--tensor-parallel-size", FIT, "N", "devices in each data-parallel rank (default: all)",
          .count = { &out->fit.parallelism.tensor, 1, MAX_DEVICES } },
        { "--data-parallel-size", FIT, "N",
          "ranks, each with its own cache and its own copy of all but\n"
          "the routed experts (default: 1)",
          .count = { &out->fit.parallelism.data, 1, MAX_DEVICES } },
        { "--enable-expert-parallel", FIT, NULL, "put each routed expert whole on one device",
          .is_given = &out->fit.parallelism.has_expert_parallel },
        { "--context", FIT, "N",
          "tokens that the KV cache must hold (default: 4096, or the\nmodel's limit if that is "
          "less)",
          .count = { &out->fit.context, 1, MAX_CONTEXT } },
        { "--format", QUANTIZE, "NAME",
          "compressed-tensors, ascend or ascend-legacy (default: what the\n"
          "engine and device need, or else the first)",
          .set = set_format },
        { "--skip", QUANTIZE, "PATTERN",
          "keep these modules float: a glob for whole names, or a regex\n"
          "after 're:'; may be repeated",
          .set = add_skip },
        { "--layer", QUANTIZE, "PATTERN=SCHEME",
          "give these modules another scheme, or float; the last wins", .set = add_linear },
        { "--calib", CALIBRATORS, "FILE",
          "plain text or JSON records; may be .gz or .zst (default: built-in text)", has_text,
          .path = &text->path },
        { "--calib-text", CALIBRATORS, "TEXT", "one sample, in place of a file; may be repeated",
          has_text, .set = add_text },
        { "--text", EVAL, "FILE",
          "plain text or JSON records; may be .gz or .zst (default: built-in text)", has_text,
          .path = &text->path },
        { "--samples", CALIBRATORS, "N", "the most samples to use (default: 32)", has_text,
          .count = { &text->count, 1, MAX_SAMPLES } },
        { "--samples", EVAL, "N", "the most samples to use (default: 8)", has_text,
          .count = { &text->count, 1, MAX_SAMPLES } },
        { "--seq-len", CALIBRATORS | EVAL, "N", "the most tokens in a sample (default: 512)",
          has_text, .count = { &text->length, 2, MAX_SAMPLE_TOKENS } },
        { "--precision", CALIBRATORS, "NAME",
          "bf16 or fp32, for calibration's products (default: the faster)", .set = set_precision },
        { "--save-every", CALIBRATORS, "SECONDS",
          "between calibration's resume points (default: 30; 0: each layer)",
          .count = { &write->calibration.save_seconds, 0, MAX_SAVE_SECONDS } },
        { "--stats", QUANTIZE, "FILE", "use the result of `requant calibrate`",
          .path = &write->calibration.statistics_path },
        { "--max-kl", EVAL, "X", "fail if a model's KL from the first is over X",
          .set = set_max_kl },
        { "--max-kl", QUANTIZE, "X", "fail if the output's KL from the source is over X",
          .set = set_max_kl },
        { "--text", QUANTIZE, "FILE", "the text for --max-kl (default: that of `eval`)",
          .path = &write->gate.text_path },
        { "--for-max-size", CALIBRATE, NULL,
          "measure each layer's effect closely, as `quantize --max-size`\n"
          "needs it; takes nearly twice as long",
          .is_given = &out->measures_closely },
        { "--dtype", CONVERT, "NAME",
          "bf16, fp16 or fp32 (default: the source's 16-bit dtype, or bf16)", .set = set_dtype },
        { "--dtype", QUANTIZE, "NAME",
          "bf16 or fp16, for scales and float tensors (default: the\n"
          "source's 16-bit dtype, or bf16)",
          .set = set_dtype },
        { "--max-shard-size", WRITERS, "SIZE",
          "the most in a shard (default: one for each of the source's)",
          .size = &write->options.max_shard_size },
        { "--compress", WRITERS, NULL, "write shards as .safetensors.zst, which `zstd -d` unpacks",
          .is_given = &write->options.compresses },
        { "--part", WRITERS, "K/N",
          "write only the K-th of N shares of the shards; auto takes K and N\n"
          "from Slurm or MPI, and auto/N takes K from Kubernetes",
          &write->calibration.is_split, .part = &write->part },
        { "--dry-run", WRITERS | CALIBRATE, NULL, "check and plan, but write nothing",
          .is_given = &write->is_dry_run },
        { "--force", WRITERS, NULL, "replace the model that DST holds", .is_given = &write->force },
        { "--staging", EVERY, "DIR",
          "where to keep the downloads of an hf:// model (default: beside\nthe output, or else in "
          "TMPDIR or /var/tmp)",
          .path = &out->staging },
        { "--threads", EVERY, "N", "default: all the cores that we may use",
          .count = { &out->threads, 1, MAX_THREADS } },
        { "--max-memory", EVERY, "SIZE",
          "a hard cap, such as 512M or 4G (default: half of what we may use)",
          .size = &out->max_memory },
        /* The console needs these two before parsing starts, and has taken them. */
        { "--json", EVERY, NULL, "print the result as one JSON object, and all else as JSON lines",
          .is_given = NULL },
        { "--quiet", EVERY, NULL, "no progress, notes or closing summary", .is_given = NULL },
        { "--help", EVERY, NULL, "print this text", .is_given = &out->wants_help },
        { 0 },
    };

    return arena_copy(&out->arena, flags, sizeof flags);
}

static const struct flag *find_flag(const struct flag *flags, const char *word, unsigned commands)
{
    for (const struct flag *flag = flags; flag->name; flag++)
        if ((flag->commands & commands) && is_flag_named(word, flag->name))
            return flag;
    return NULL;
}

static int refuse_flag(const struct flag *flags, const char *word, unsigned command,
                       struct error *err)
{
    struct suggestion suggestion = { .word = word };

    for (const struct flag *flag = flags; flag->name; flag++)
        if (flag->commands & command)
            suggestion_offer(&suggestion, flag->name, flag->name);
    if (command & WRITERS)
        offer_script_flags(&suggestion);
    return refuse(err, "%s: %s%s; see --help", word,
                  find_flag(flags, word, EVERY) ? "not a flag of this command" : "unknown flag",
                  suggestion_text(&suggestion).text);
}

int check_dashes(char **words, struct error *err)
{
    /* Hyphen, non-breaking hyphen, en dash, em dash, minus, and the full-width minus. */
    static const char *const dashes[] = {
        "\u2010", "\u2011", "\u2013", "\u2014", "\u2212", "\uff0d"
    };

    for (; *words && !text_is(*words, "--"); words++)
        for (size_t i = 0; i < COUNT_OF(dashes); i++) {
            const char *word = *words, *dash = strstr(word, dashes[i]);
            if (dash && (dash == word || *word == '-') && dash < word + strcspn(word, "=") &&
                !path_exists(word))
                return refuse(err,
                              "%s: has an en dash or the like (%s), as flags pasted from a web "
                              "page do; type it with plain hyphens, as in --flag",
                              word, dashes[i]);
        }
    return 0;
}

static int take_value(struct arguments *arguments, const struct flag *flag, const char *value,
                      struct error *err)
{
    if (flag->set)
        return flag->set(arguments, (struct given){ flag->name, value, err });
    if (flag->size)
        return parse_size(flag->name, value, flag->size, err);
    if (flag->part)
        return parse_part(flag->name, value, flag->part, err);
    if (flag->count.value)
        return parse_count(flag->name, value, flag->count.least, flag->count.most,
                           flag->count.value, err);
    *flag->path = value;
    return 0;
}

/* Returns how many words the flag took, or -1. */
static int parse_flag(struct arguments *arguments, const struct flag *flags, char **words,
                      struct error *err)
{
    const char *word = text_is(*words, "-h") ? "--help" : *words, *equals = strchr(word, '=');
    const struct flag *flag = find_flag(flags, word, 1u << arguments->command);

    if (!flag)
        return refuse_flag(flags, word, 1u << arguments->command, err);
    if (!flag->value_name && equals)
        return refuse(err, "%s takes no value", flag->name);
    if (flag->is_given)
        *flag->is_given = true;
    if (!flag->value_name)
        return 1;
    const char *value = equals ? equals + 1 : words[1];
    if (!value || !*value || (!equals && starts_with(value, "--")))
        return refuse(err, "%s needs a value: %s %s", flag->name, flag->name, flag->value_name);
    if (take_value(arguments, flag, value, err))
        return -1;
    return equals ? 1 : 2;
}

int arguments_parse(struct arguments *arguments, enum command_id command, char **words,
                    struct error *err)
{
    bool flags_ended = false;

    *arguments = (struct arguments){ .command = command, .write.gate.most = INFINITY };
    arguments->write.calibration.text =
        (struct text_request){ .count = command == COMMAND_EVAL ? EVALUATION_SAMPLES
                                                                : CALIBRATION_SAMPLES,
                               .length = SAMPLE_TOKENS };
    arguments->write.calibration.save_seconds = SAVE_SECONDS;
    arguments->write.options.scheme = command == COMMAND_QUANTIZE ? DEFAULT_SCHEME : NULL;
    const struct flag *flags = flags_for(arguments);
    for (int taken; *words; words += taken) {
        taken = 1;
        if (!**words)
            return refuse(err, "an argument is empty; is a shell variable unset?");
        if (flags_ended || **words != '-')
            array_push(&arguments->operands, *words);
        else if (text_is(*words, "--"))
            flags_ended = true;
        else
            taken = parse_flag(arguments, flags, words, err);
        if (taken < 0)
            return -1;
    }
    return 0;
}

void arguments_free(struct arguments *arguments)
{
    free(arguments->operands.items);
    arena_free(&arguments->arena);
    free(arguments->write.options.choices.items);
}

void arguments_print_help(enum command_id command)
{
    enum { COLUMN = 25 };
    struct arguments unused = { 0 };

    for (const struct flag *flag = flags_for(&unused); flag->name; flag++) {
        if (!(flag->commands & 1u << command))
            continue;
        int used = printf("  %s", flag->name);
        if (flag->value_name)
            used += printf(" %s", flag->value_name);
        char *rest = arena_printf(&unused.arena, "%s", flag->help);
        if (used >= COLUMN) {
            putchar('\n');
            used = 0;
        }
        printf("%*s%s\n", COLUMN - used, "", strsep(&rest, "\n"));
        while (rest)
            printf("%*s%s\n", COLUMN, "", strsep(&rest, "\n"));
    }
    arguments_free(&unused);
    if (1u << command & WRITERS)
        printf("\nIt also takes the flags of %s.\n",
               command == COMMAND_CONVERT
                   ? "fp8_cast_bf16.py"
                   : "quant_deepseek_w8a8.py, quant_qwen.py and quantifier.py");
}
