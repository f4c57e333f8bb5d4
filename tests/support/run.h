/* Runs the real program, in a scratch folder that each test has to itself. */
#pragma once

#include <criterion/criterion.h>
#include <sys/types.h>

#include "tests/support/files.h"

void enter_scratch(void);
void leave_scratch(void);
#define SUITE(name) TestSuite(name, .init = enter_scratch, .fini = leave_scratch)

/* Empties the scratch folder, between the cases of a table; failures then name the new case. */
void start_case(const char *name);
void name_case(const char *name); /* keeps the folder */
const char *current_case(void);

struct launch {
    const char *const *words;
    const char *fault;    /* CALL:N:ACTION, as faults.c explains */
    const char *file;     /* a glob for the names that the fault is limited to */
    const char *variable; /* NAME=VALUE, for requant or for faults.c; spaces separate several */
    bool has_one_core;
    bool measures_memory;
    bool is_bare;            /* without faults.c, so that syncs are real */
    bool heeds_permissions;  /* even if the tests run as root */
    unsigned closed_streams; /* bit N closes descriptor N */
    size_t file_size_limit, address_limit, data_limit;
    unsigned short columns; /* not 0: stderr is a terminal this wide */
    const char *stdout_path;
    bool stdout_is_terminal; /* the same one, so that `err` has both */
};

struct run {
    const char *command, *logs;
    pid_t pid;
    int terminal;
    bool is_stopped;

    /* Once finished: */
    int status; /* 128 + the signal, if one ended it */
    const char *out, *err;
    size_t peak_memory;
    bool was_struck; /* by the fault */
};

struct run *start_run(struct launch launch);
struct run *finish_run(struct run *run);

/* Waits for a "stop" fault. finish_run() lets the program go on. */
struct run *wait_until_stopped(struct run *run);

/* The words, then any other members of struct launch: REQUANT(CONVERT("--json"), .columns = 80) */
#define REQUANT(...) finish_run(start_run((struct launch){ .words = __VA_ARGS__ }))
#define REQUANT_STOPPED(...) wait_until_stopped(start_run((struct launch){ .words = __VA_ARGS__ }))

/* From "src" to "out", with any further words. */
#define CONVERT(...) ((const char *const[16]){ "convert", "src", "out", __VA_ARGS__ })
#define QUANTIZE(...) \
    ((const char *const[16]){ "quantize", "src", "out", "--method", "rtn", __VA_ARGS__ })

/* Checks the exit status, and that stderr has each of `phrases`. A failure prints no result, only
 * its JSON. */
struct run *expect_exit(struct run *run, int status, const char *const *phrases);
struct run *expect_success(struct run *run);
#define EXPECT_REMARK(run, ...) expect_exit(run, 0, LIST(__VA_ARGS__))
#define EXPECT_FAILURE(run, ...) expect_exit(run, 1, LIST(__VA_ARGS__))
#define EXPECT_REFUSAL(run, ...) expect_exit(run, 2, LIST(__VA_ARGS__))

void expect_text(const char *whole, const char *phrase);
void expect_no_text(const char *whole, const char *phrase);

/* The one object that a run printed. json_result() also expects success. */
json_object *printed_by(const struct run *run);
json_object *json_result(struct run *run);

/* The command is refused for its low --max-memory. Returns the cap that it advises. */
size_t least_mib(const char *const *words);

/* Sanitizers map memory of their own. */
void skip_if_sanitized(void);
