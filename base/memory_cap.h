/* Stops the process before its resident memory passes a cap.
 *
 * A job's budget sizes its buffers and its threads. It cannot foresee what headers, plans and text
 * take, much of it inside libraries. So malloc() and its kin ask here first. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether the cap leaves the process, as it is now, any room to work. */
bool memory_cap_can_hold(uint64_t bytes);

/* Call once, before any thread starts. `on_overrun` does not return, and may run on any thread,
 * inside malloc(). If it is NULL, the process runs on, and memory_cap_needed() is still kept. */
void memory_cap_set(uint64_t bytes, void (*on_overrun)(void));

/* Call before the process takes so many more bytes. */
void memory_cap_admit(size_t bytes);

/* The least cap that would have admitted everything so far. */
uint64_t memory_cap_needed(void);
