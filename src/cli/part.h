/* Finds which part of a job this process is, from --part and from Slurm, MPI or Kubernetes. */
#pragma once

#include "src/stream/shares.h"

/* "K/N"; or "auto" or "auto/N", which ask the launcher's environment. */
int parse_part(const char *flag, const char *text, struct part *part, struct error *err);
