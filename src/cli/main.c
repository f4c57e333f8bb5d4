#include <libgen.h>
#include <stdlib.h>

#include "base/host.h"
#include "formats/hub/hub.h"
#include "src/cli/commands.h"
#include "src/cli/process.h"
#include "src/cli/scripts.h"
#include "src/cli/values.h"
#include "src/stream/separation.h"

#define WRITER_DETAILS                                                                            \
    "SRC is a model folder, one .safetensors file, or hf://ORG/NAME, and is never changed.\nDST " \
    "is a folder. "                                                                               \
    "If a run stops, the same command finishes it.\n\n"

static const struct command {
    const char *name, *operands, *summary, *details;
    size_t least_operands, most_operands;
    int (*run)(const struct invocation *invocation, struct error *err);
} commands[COMMAND_COUNT] = {
    [COMMAND_CONVERT] = { "convert", "SRC DST",
                          "Write a quantized or float model as BF16, FP16 or F32",
                          WRITER_DETAILS
                          "Examples:\n"
                          "  requant convert DeepSeek-R1 DeepSeek-R1-bf16\n"
                          "  requant convert QwQ-32B QwQ-32B-fp16 --device 310P\n"
                          "  requant convert DeepSeek-R1 out --max-shard-size 5GB --dry-run\n",
                          2, 2, command_write },
    [COMMAND_QUANTIZE] = { "quantize", "SRC DST", "Write a model with 8-bit or 4-bit weights",
                           WRITER_DETAILS
                           "Examples:\n"
                           "  requant quantize DeepSeek-R1 DeepSeek-R1-w8a8 --method rtn\n"
                           "  requant quantize QwQ-32B QwQ-32B-w8a8 --engine mindie --device 910B\n"
                           "  requant quantize QwQ-32B out --skip '*.down_proj' --skip "
                           "'re:.*layers\\.[0-2]\\..*'\n",
                           2, 2, command_write },
    [COMMAND_CALIBRATE] = { "calibrate", "SRC STATS",
                            "Run a model on text, and save what quantizing needs",
                            "STATS is a safetensors file. `quantize --stats` uses it for any "
                            "scheme, format or dtype.\n\n"
                            "Examples:\n"
                            "  requant calibrate QwQ-32B qwq.stats\n"
                            "  requant calibrate QwQ-32B qwq.stats --calib prompts.jsonl --samples "
                            "64 --dry-run\n",
                            2, 2, command_calibrate },
    [COMMAND_EVAL] = { "eval", "SRC [OTHER]...",
                       "Measure perplexity, and how far other folders are from SRC",
                       "Quantized arithmetic is simulated from the stored tensors. The tokenizer "
                       "is SRC's.\nFor an embedding model or a reranker, vectors or scores are "
                       "compared.\n\n"
                       "Examples:\n"
                       "  requant eval QwQ-32B QwQ-32B-w8a8\n"
                       "  requant eval QwQ-32B ours theirs --text wiki.txt --samples 16 --max-kl "
                       "0.02\n",
                       1, SIZE_MAX, command_eval },
    [COMMAND_VERIFY] = { "verify", "DIR",
                         "Check that a folder is whole, and that a server would load it",
                         "It checks the bytes against the manifest, if there is one, and then any "
                         "tool's folder against\n"
                         "the loaders' rules. The exit status is 1 if there are problems.\n\n"
                         "Examples:\n"
                         "  requant verify QwQ-32B-w8a8\n"
                         "  requant verify QwQ-32B-w8a8 --engine mindie --device 910B\n",
                         1, 1, command_verify },
    [COMMAND_INSPECT] = { "inspect", "SRC", "Say what a model is and holds, from its headers alone",
                          "The exit status is 1 if there are problems.\n\n"
                          "Example:\n"
                          "  requant inspect DeepSeek-R1\n",
                          1, 1, command_inspect },
    [COMMAND_FIT] = { "fit", "SRC",
                      "Say in which form a model fits your devices, and how to make it",
                      "SRC is a model folder, or before the download hf://ORG/NAME or its "
                      "config.json.\n\n"
                      "Examples:\n"
                      "  requant fit QwQ-32B --device 910A --count 4\n"
                      "  requant fit config.json --device-memory 24G --count 2 --context 32768\n",
                      1, 1, command_fit },
};

static void print_overview(FILE *out)
{
    fputs("requant converts and quantizes LLM checkpoints on a CPU, in bounded memory.\n\n"
          "Usage: requant COMMAND ARGUMENTS [FLAGS]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COMMAND_COUNT; i++)
        fprintf(out, "  %-10s %-16s %s\n", commands[i].name, commands[i].operands,
                commands[i].summary);
    fputs("\nExamples:\n"
          "  requant fit hf://Qwen/QwQ-32B --device 910B --count 2\n"
          "  requant convert DeepSeek-R1 DeepSeek-R1-bf16\n"
          "  requant quantize QwQ-32B QwQ-32B-w8a8\n\n"
          "`requant COMMAND --help` lists the flags, and `requant --version` gives the version.\n"
          "Exit status: 0 done, 1 failed at run time, 2 bad usage or bad input.\n",
          out);
}

static void print_help(enum command_id id)
{
    const struct command *command = &commands[id];

    printf("Usage: requant %s %s [FLAGS]\n\n%s.\n%s\nFlags:\n", command->name, command->operands,
           command->summary, command->details);
    arguments_print_help(id);
}

static struct resources resources_for(const struct arguments *arguments, struct console *console)
{
    return (struct resources){
        .threads = arguments->threads ? arguments->threads : host_cores(),
        .max_memory = arguments->max_memory ? arguments->max_memory : host_memory() / 2,
        .kernels = kernels_for(text_is(getenv("REQUANT_KERNELS"), "c") ? 0 : cpu_features()),
        .reporter = &console->reporter,
    };
}

/* Beside the output, since that disk is a large one. */
static const char *staging_parent(struct arguments *arguments, const char *output)
{
    struct arena *arena = &arguments->arena;

    if (arguments->staging)
        return arguments->staging;
    if (!output)
        return host_temporary_folder();
    char *whole = realpath(output, NULL); /* "." has a parent too */
    char *parent = dirname(arena_printf(arena, "%s", whole ? whole : output));

    free(whole);
    return nearest_existing(parent, arena);
}

static int open_named_models(const struct invocation *invocation, struct error *err)
{
    struct arguments *arguments = invocation->arguments;
    const char **operands = arguments->operands.items;
    const char *output = commands[arguments->command].least_operands == 2 ? operands[1] : NULL;
    size_t sources = output ? 1 : arguments->operands.count;
    /* A dry run must not take up, and then delete, the downloads of the real one. */
    const char *run = arena_printf(
        &arguments->arena, "%d %d %u %s", arguments->command, arguments->write.is_dry_run,
        arguments->write.part.number,
        output ? last_part(without_closing_slashes(output, &arguments->arena), '/') : "");

    if (output && is_hub_name(output))
        return refuse(err, "%s: requant does not upload; give a local path for the output", output);
    struct hub_request request = {
        .parent = staging_parent(arguments, output),
        .run = run,
        .reads_weights = arguments->command != COMMAND_FIT &&
                         arguments->command != COMMAND_INSPECT && !arguments->write.is_dry_run,
        .reporter = invocation->resources.reporter,
    };

    for (size_t i = 0; i < sources; i++) {
        request.name = operands[i];
        if (is_hub_name(request.name) &&
            (hub_open(&request, err) ||
             (output && check_outside_output(request.parent, output, err))))
            return -1;
    }
    return 0;
}

static int run_command(struct arguments *arguments, struct console *console, struct error *err)
{
    const struct command *command = &commands[arguments->command];
    size_t count = arguments->operands.count;

    if (arguments->wants_help) {
        print_help(arguments->command);
        return 0;
    }
    if (count < command->least_operands || count > command->most_operands)
        return refuse(err, "%s takes %s, and got %zu; see `requant %s --help`%s", command->name,
                      command->operands, count, command->name,
                      count > command->most_operands ? " (quote any pattern with a * in it)" : "");

    struct invocation invocation = { arguments, resources_for(arguments, console), console };
    keep_under_cap(invocation.resources.max_memory,
                   arguments->command != COMMAND_INSPECT && arguments->command != COMMAND_FIT);
    bool failed = open_named_models(&invocation, err) || command->run(&invocation, err);

    hub_close_all(err);
    return failed ? -1 : 0;
}

/* For the two that shape what parsing itself says. */
static bool has_switch(char **words, const char *name)
{
    while (*words && !text_is(*words, "--") && !text_is(*words, name))
        words++;
    return text_is(*words, name);
}

static int run(char **words, struct console *console, struct error *err)
{
    const char *names[COMMAND_COUNT];
    struct arguments arguments = { 0 };

    if (check_dashes(words, err))
        return -1;
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        names[i] = commands[i].name;
        if (text_is(*words, "help") && text_is(words[1], names[i])) {
            print_help(i);
            return 0;
        }
    }
    if (matches_any(*words, LIST("--help", "-h", "help"))) {
        print_overview(stdout);
        return 0;
    }
    if (text_is(*words, "--version")) {
        puts("requant " REQUANT_VERSION);
        return 0;
    }
    int id = parse_name("unknown command", *words, names, COMMAND_COUNT, err);
    if (id < 0)
        return -1;
    struct arena arena = { 0 };
    console->is_quiet = has_switch(words, "--quiet");
    words = id == COMMAND_CONVERT || id == COMMAND_QUANTIZE
                ? translate_script_flags(names[id], words + 1, &arena, &console->reporter, err)
                : words + 1;
    bool failed = !words || arguments_parse(&arguments, id, words, err) ||
                  run_command(&arguments, console, err);
    arguments_free(&arguments);
    arena_free(&arena);
    return failed ? -1 : 0;
}

int main(int argc, char **argv)
{
    struct console console = console_make(has_switch(argv, "--json"));
    struct error err = { 0 };

    prepare_process(console.is_json);
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_BAD_INPUT;
    }
    return console_finish(&console, run(argv + 1, &console, &err), &err);
}
