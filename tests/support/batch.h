/* For tests that stop, split or pack a run. This brings in all the other support. */
#pragma once

#include <signal.h>

#include "tests/support/ascend.h"

#define KILLED (128 + SIGKILL)

/* What the command gives when nothing is in its way. "out" is then removed. */
const char *clean_fingerprint(const char *const *words);

/* Kills the command at one rename after another, each time from an empty "out". */
void interrupt_once_there_is(const char *path, const char *const *words);

/* Whatever in "out" has its final name is complete, and config.json is there only if all else is.
 */
void expect_only_whole_files(const char *wanted);

/* "out" is as wanted, and its run folder has nothing temporary left. */
void expect_finished(const char *wanted);

/* The lines of `content` that match the glob, ending in NULL. */
const char **lines_like(const char *content, const char *glob);
size_t count_lines(const char *content, const char *glob);

/* Every line on stderr is a JSON event with the documented keys. Returns those of one type. */
json_object *events_of(const struct run *run, const char *type);
