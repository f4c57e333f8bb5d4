/* Flags are matched whole. getopt_long() would accept abbreviations, which a later flag could
 * make ambiguous. */
#include "src/cli/arguments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/part.h"
#include "src/cli/scripts.h"
#include "src/cli/values.h"

enum {
    MAX_THREADS = 4096,
    MAX_DEVICES = 4096,
    MAX_CONTEXT = 1 << 30,
    CALIBRATION_SAMPLES = 32,
    EVALUATION_SAMPLES = 8,
    SAMPLE_TOKENS = 512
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
        names[scheme_number(row)] = row->name;
    int found = parse_name(in.flag, name, names, MAX_SCHEMES, in.err);
    *scheme = found > 0 ? &schemes[found - 1] : NULL;
    return found < 0 ? -1 : 0;
}

static int set_scheme(struct arguments *out, struct given in)
{
    out->write.options.has_scheme = true;
    return parse_scheme(in, in.value, false, &out->write.options.scheme);
}

static int set_method(struct arguments *out, struct given in)
{
    int found = parse_name(in.flag, in.value, method_names, METHOD_COUNT, in.err);

    out->write.options.method = MAX(found, 0);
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
    int found = parse_name(in.flag, in.value, engine_names, ENGINE_COUNT, in.err);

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

static struct text_request *text_of(struct arguments *out)
{
    out->write.evidence.has_text_flags = true;
    return &out->write.evidence.text;
}

static int set_text(struct arguments *out, struct given in)
{
    text_of(out)->path = in.value;
    return 0;
}

/* As a line of JSON. */
static int add_text(struct arguments *out, struct given in)
{
    struct text_request *text = text_of(out);
    struct text_stream stream;

    fputs(text->records ? text->records : "", text_stream_open(&stream));
    json_write_string(stream.file, in.value);
    fputc('\n', stream.file);
    text->records = text_stream_close(&stream, &out->arena);
    return 0;
}

static int set_samples(struct arguments *out, struct given in)
{
    return parse_count(in.flag, in.value, 1, MAX_SAMPLES, &text_of(out)->count, in.err);
}

static int set_sample_length(struct arguments *out, struct given in)
{
    return parse_count(in.flag, in.value, 2, MAX_SAMPLE_TOKENS, &text_of(out)->length, in.err);
}

static int set_statistics(struct arguments *out, struct given in)
{
    out->write.evidence.statistics_path = in.value;
    return 0;
}

static int set_max_kl(struct arguments *out, struct given in)
{
    char *end;

    out->max_kl = strtod(in.value, &end);
    if (*end || !isfinite(out->max_kl) || out->max_kl < 0)
        return refuse(in.err, "%s: '%s' is not a number of nats, such as 0.02", in.flag, in.value);
    return 0;
}

static int set_max_shard_size(struct arguments *out, struct given in)
{
    return parse_size(in.flag, in.value, &out->write.options.max_shard_size, in.err);
}

static int set_part(struct arguments *out, struct given in)
{
    out->write.evidence.is_split = true;
    return parse_part(in.flag, in.value, &out->write.part, in.err);
}

static int set_device_memory(struct arguments *out, struct given in)
{
    return parse_size(in.flag, in.value, &out->fit.device_memory, in.err);
}

static int set_device_count(struct arguments *out, struct given in)
{
    return parse_count(in.flag, in.value, 1, MAX_DEVICES, &out->fit.count, in.err);
}

static int set_context(struct arguments *out, struct given in)
{
    return parse_count(in.flag, in.value, 1, MAX_CONTEXT, &out->fit.context, in.err);
}

static int set_threads(struct arguments *out, struct given in)
{
    return parse_count(in.flag, in.value, 1, MAX_THREADS, &out->threads, in.err);
}

static int set_max_memory(struct arguments *out, struct given in)
{
    return parse_size(in.flag, in.value, &out->max_memory, in.err);
}

#define SWITCH(member) .switch_at = offsetof(struct arguments, member)

static const struct flag {
    const char *name;
    unsigned commands;
    const char *value_name; /* NULL for a switch */
    const char *help;
    int (*set)(struct arguments *out, struct given in);
    size_t switch_at;
} flags[] = {
    { "--scheme", QUANTIZE, "NAME",
      "w8a8: INT8 weights, INT8 activations scaled per token (default,\nunless the device needs "
      "another)\n"
      "w8a8-static: calibrated activation scales, where they are safe\n"
      "w8a16: INT8 weights, 16-bit activations\n"
      "fp8: FP8 weights and activations",
      .set = set_scheme },
    { "--method", QUANTIZE, "NAME",
      "smooth: calibrate and smooth (default, if the model can be run)\nbest: also rotate, and "
      "round by GPTQ; slower, with the least error\nrtn: only round to nearest",
      .set = set_method },
    { "--engine", WRITERS | VERIFY | FIT, "NAME",
      "vllm, sglang, vllm-ascend or mindie: obey its rules", .set = set_engine },
    { "--device", WRITERS | VERIFY | FIT, "NAME",
      "such as 310P, 910B, 800I-A2, K100_AI or A100: obey its limits", .set = set_device },
    { "--device-memory", FIT, "SIZE", "of one device, such as 32G (default: that of --device)",
      .set = set_device_memory },
    { "--count", FIT, "N", "devices that share the model by tensor parallelism (default: 1)",
      .set = set_device_count },
    { "--context", FIT, "N", "tokens that the KV cache must hold (default: 4096)",
      .set = set_context },
    { "--format", QUANTIZE, "NAME",
      "compressed-tensors, ascend or ascend-legacy (default: what the\nengine and device need, or "
      "else the first)",
      .set = set_format },
    { "--skip", QUANTIZE, "PATTERN",
      "keep these modules float: a glob for whole names, or a regex\nafter 're:'; may be repeated",
      .set = add_skip },
    { "--layer", QUANTIZE, "PATTERN=SCHEME",
      "give these modules another scheme, or float; the last wins", .set = add_linear },
    { "--calib", CALIBRATORS, "FILE",
      "plain text or JSON records; may be .gz or .zst (default: built-in text)", .set = set_text },
    { "--calib-text", CALIBRATORS, "TEXT", "one sample, in place of a file; may be repeated",
      .set = add_text },
    { "--text", EVAL, "FILE",
      "plain text or JSON records; may be .gz or .zst (default: built-in text)", .set = set_text },
    { "--samples", CALIBRATORS, "N", "the most samples to use (default: 32)", .set = set_samples },
    { "--samples", EVAL, "N", "the most samples to use (default: 8)", .set = set_samples },
    { "--seq-len", CALIBRATORS | EVAL, "N", "the most tokens in a sample (default: 512)",
      .set = set_sample_length },
    { "--stats", QUANTIZE, "FILE", "use the result of `requant calibrate`", .set = set_statistics },
    { "--max-kl", EVAL, "X", "fail if a model's KL from the first is over X", .set = set_max_kl },
    { "--dtype", CONVERT, "NAME",
      "bf16, fp16 or fp32 (default: the source's 16-bit dtype, or bf16)", .set = set_dtype },
    { "--dtype", QUANTIZE, "NAME",
      "bf16 or fp16, for scales and float tensors (default: the\nsource's 16-bit dtype, or bf16)",
      .set = set_dtype },
    { "--max-shard-size", WRITERS, "SIZE",
      "cut shards anew (default: one for each of the source's)", .set = set_max_shard_size },
    { "--compress", WRITERS, NULL, "write shards as .safetensors.zst, which `zstd -d` unpacks",
      SWITCH(write.options.compresses) },
    { "--part", WRITERS, "K/N",
      "write only the K-th of N shares of the shards; auto takes K and N\nfrom Slurm or MPI, and "
      "auto/N takes K from Kubernetes",
      .set = set_part },
    { "--dry-run", WRITERS | CALIBRATE, NULL, "check and plan, but write nothing",
      SWITCH(write.is_dry_run) },
    { "--force", WRITERS, NULL, "replace the model that DST holds", SWITCH(write.force) },
    { "--threads", EVERY, "N", "default: all the cores that we may use", .set = set_threads },
    { "--max-memory", EVERY, "SIZE",
      "a hard cap, such as 512M or 4G (default: half of what we may use)", .set = set_max_memory },
    { "--json", EVERY, NULL, "print the result as one JSON object, and all else as JSON lines",
      SWITCH(wants_json) },
    { "--quiet", EVERY, NULL, "no progress, notes or closing summary", SWITCH(is_quiet) },
    { "--help", EVERY, NULL, "print this text", SWITCH(wants_help) },
};

static const struct flag *find_flag(const char *word, unsigned commands)
{
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if ((flag->commands & commands) && is_flag_named(word, flag->name))
            return flag;
    return NULL;
}

static int refuse_flag(const char *word, unsigned command, struct error *err)
{
    struct suggestion suggestion = { .word = word };

    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if (flag->commands & command)
            suggestion_offer(&suggestion, flag->name, flag->name);
    if (command & WRITERS)
        offer_script_flags(&suggestion);
    return refuse(err, "%s: %s%s; see --help", word,
                  find_flag(word, EVERY) ? "not a flag of this command" : "unknown flag",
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

/* Returns how many words the flag took, or -1. */
static int parse_flag(struct arguments *arguments, char **words, struct error *err)
{
    const char *word = text_is(*words, "-h") ? "--help" : *words, *equals = strchr(word, '=');
    const struct flag *flag = find_flag(word, 1u << arguments->command);

    if (!flag)
        return refuse_flag(word, 1u << arguments->command, err);
    if (!flag->value_name && equals)
        return refuse(err, "%s takes no value", flag->name);
    if (!flag->value_name) {
        *(bool *)((char *)arguments + flag->switch_at) = true;
        return 1;
    }
    const char *value = equals ? equals + 1 : words[1];
    if (!value || !*value || (!equals && starts_with(value, "--")))
        return refuse(err, "%s needs a value: %s %s", flag->name, flag->name, flag->value_name);
    if (flag->set(arguments, (struct given){ flag->name, value, err }))
        return -1;
    return equals ? 1 : 2;
}

int arguments_parse(struct arguments *arguments, enum command_id command, char **words,
                    struct error *err)
{
    bool flags_ended = false;

    *arguments = (struct arguments){ .command = command, .max_kl = INFINITY };
    arguments->write.evidence.text =
        (struct text_request){ .count = command == COMMAND_EVAL ? EVALUATION_SAMPLES
                                                                : CALIBRATION_SAMPLES,
                               .length = SAMPLE_TOKENS };
    arguments->write.options.scheme = command == COMMAND_QUANTIZE ? DEFAULT_SCHEME : NULL;
    for (int taken; *words; words += taken) {
        taken = 1;
        if (!**words)
            return refuse(err, "an argument is empty; is a shell variable unset?");
        if (flags_ended || **words != '-')
            array_push(&arguments->operands, *words);
        else if (text_is(*words, "--"))
            flags_ended = true;
        else
            taken = parse_flag(arguments, words, err);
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

    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!(flag->commands & 1u << command))
            continue;
        int used = printf("  %s %s", flag->name, flag->value_name ? flag->value_name : "");
        for (const char *line = flag->help; *line; line += *line == '\n', used = 0) {
            int length = (int)strcspn(line, "\n");
            printf("%*s%.*s\n", MAX(COLUMN - used, 1), "", length, line);
            line += length;
        }
    }
    if (1u << command & WRITERS)
        printf("\nIt also takes the flags of %s.\n",
               command == COMMAND_CONVERT
                   ? "fp8_cast_bf16.py"
                   : "quant_deepseek_w8a8.py, quant_qwen.py and quantifier.py");
}
