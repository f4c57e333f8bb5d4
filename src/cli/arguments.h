/* The command line, parsed. */
#pragma once

#include "src/job/fit_model.h"
#include "src/job/write_model.h"

enum command_id {
    COMMAND_CONVERT,
    COMMAND_QUANTIZE,
    COMMAND_CALIBRATE,
    COMMAND_EVAL,
    COMMAND_VERIFY,
    COMMAND_INSPECT,
    COMMAND_FIT,
    COMMAND_COUNT
};

struct arguments {
    struct arena arena;
    enum command_id command;
    ARRAY(const char *) operands;
    bool wants_help;
    unsigned threads;    /* 0: the default */
    uint64_t max_memory; /* likewise */
    const char *staging; /* or NULL */
    bool measures_closely;
    struct write_request write;
    struct fit_request fit;
};

/* Parses what follows the command's name. Free the arguments even after a failure. */
int arguments_parse(struct arguments *arguments, enum command_id command, char **words,
                    struct error *err);
void arguments_free(struct arguments *arguments);

/* Prints a line or two for each flag that the command takes. */
void arguments_print_help(enum command_id command);

/* Refuses a flag whose hyphens a web page or a word processor has made into dashes. */
int check_dashes(char **words, struct error *err);
