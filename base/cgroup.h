/* The limits that a container or a batch scheduler has set, in either version of cgroups. */
#pragma once

/* The least over this process's group and those above it; infinite if there is none. */
double cgroup_memory_bytes(void);
double cgroup_cores(void);
