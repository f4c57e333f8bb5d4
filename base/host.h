/* What the machine has, and what this process uses of it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What this process may use, by its CPU affinity and its cgroups. */
uint64_t host_memory(void);
unsigned host_cores(void);

/* The most memory that this process has held so far, mapped pages included. */
uint64_t host_peak_memory(void);

/* What it holds now; 0 without /proc. Allocates nothing, and keeps errno. */
uint64_t host_resident_memory(void);

/* The setting that denies so many more writable addresses, such as "ulimit -v"; NULL if none. */
const char *host_limit_against(uint64_t bytes);

/* $TMPDIR, or else /var/tmp; not /tmp, which is often memory itself. */
const char *host_temporary_folder(void);

/* Seconds on a clock that only goes forward. */
double host_seconds(void);
