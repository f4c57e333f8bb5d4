/* Parses the values of flags. Each error names `flag`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* 512M, 4G, 1.5TiB (powers of 1024), 5GB (of 1000), or bytes. */
int parse_size(const char *flag, const char *text, uint64_t *size, struct error *err);

int parse_count(const char *flag, const char *text, unsigned least, unsigned most, unsigned *count,
                struct error *err);

/* The index of `text`, in any case, among `names`, of which some may be NULL; or -1. */
int parse_name(const char *flag, const char *text, const char *const *names, size_t count,
               struct error *err);

/* Whether a word is that flag, alone or with "=value". */
bool is_flag_named(const char *word, const char *name);
