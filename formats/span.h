/* UTF-8 text that carries its length, since it may hold NUL. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/memory.h"

struct span {
    const char *bytes;
    size_t size;
};

/* Starts zeroed; release `bytes` with free(). Once appended to, it has a NUL after `size`. */
struct buffer {
    char *bytes;
    size_t size, capacity;
};

struct span span_of(const char *text);
struct span span_between(struct span text, size_t begin, size_t end);
bool span_starts_with(struct span text, struct span prefix);

void buffer_append(struct buffer *buffer, struct span text);
void buffer_append_byte(struct buffer *buffer, char byte);
struct span buffer_span(const struct buffer *buffer);

/* The offset of the character that holds the byte at `at`, and of the one after that. */
size_t utf8_start(struct span text, size_t at);
size_t utf8_next(struct span text, size_t at);

int32_t utf8_decode(struct span text, size_t at);
