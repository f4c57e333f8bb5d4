/* What is wrong with a folder, or with the plan for one. Starts zeroed. */
#pragma once

#include "base/memory.h"
#include "base/report.h"

enum finding_kind { FINDING_PROBLEM, FINDING_DOUBT, FINDING_UNCHECKED, FINDING_KINDS };

struct finding {
    const char *text;           /* "cause; remedy" */
    const char *cause, *remedy; /* the remedy is "" if it is not known apart */
};

struct findings {
    struct arena arena;
    ARRAY(struct finding) of[FINDING_KINDS];
};

/* The format reads "cause; remedy", as an error's does. */
void findings_add(struct findings *findings, enum finding_kind kind, const char *format, ...)
    PRINTF_LIKE(3);
#define problem(findings, ...) findings_add(findings, FINDING_PROBLEM, __VA_ARGS__)
#define doubt(findings, ...) findings_add(findings, FINDING_DOUBT, __VA_ARGS__)
#define unchecked(findings, ...) findings_add(findings, FINDING_UNCHECKED, __VA_ARGS__)
#define REQUANTIZE "; quantize the model again"

/* Takes each line of an error as a finding, and clears the error. */
void findings_take(struct findings *findings, enum finding_kind kind, struct error *err);

/* Sorts the problems from `first` on, which threads have found in any order. */
void findings_sort(struct findings *findings, size_t first);

/* For a writer: warns of the doubts, and refuses if there are problems. Frees the findings. */
int findings_enforce(struct findings *findings, struct reporter *reporter, struct error *err);
void findings_free(struct findings *findings);
