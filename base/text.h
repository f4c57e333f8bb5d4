/* Names, sizes and text built in memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/memory.h"

#define UTF8_BOM "\xef\xbb\xbf"

bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);

/* False if `text` is NULL. */
bool text_is(const char *text, const char *wanted);

/* What follows the last `separator`, or all of `text`. */
const char *last_part(const char *text, char separator);

/* Whether any of the shell globs, a list that ends in NULL, matches all of `text`. */
bool matches_any(const char *text, const char *const *globs);
#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* With numbers in their order: "layers.2" comes before "layers.10". */
void sort_names(const char **names, size_t count);

/* How many bytes at the start are well formed. */
size_t utf8_valid_size(const char *bytes, size_t size);

/* A file name may be any bytes, but JSON can hold only this. */
bool is_utf8(const char *text);

/* The bytes in the control character that `text` starts with; 0 if it starts with none. */
size_t control_size(const char *text);

/* Returned by value, for use inside a printf call: size_text(n).text is "1.25 GiB". */
struct short_text {
    char text[128];
};

struct short_text short_printf(const char *format, ...) PRINTF_LIKE(1);
struct short_text size_text(uint64_t bytes);
struct short_text duration_text(double seconds);
struct short_text count_text(uint64_t count); /* "32.8 billion" */
struct short_text hash_text(uint64_t hash);   /* 16 hex digits */

static inline const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

/* For a command that the user may paste into a shell. */
const char *shell_quoted(const char *word, struct arena *arena);

/* A stream that collects text. The struct must not move between the two calls. */
struct text_stream {
    FILE *file;
    char *bytes;
    size_t size;
};

FILE *text_stream_open(struct text_stream *stream);

/* Returns the text, which then lives in `arena`; its length stays in stream->size. */
char *text_stream_close(struct text_stream *stream, struct arena *arena);

/* UTF-8 text that carries its length, since it may hold NUL. */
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

/* Finds the name that a mistyped word was meant to be. Set `word`, and zero the rest. */
struct suggestion {
    const char *word;
    const char *best; /* NULL while none is near */
    size_t distance;
};

/* Offers `name`, by one of its spellings. */
void suggestion_offer(struct suggestion *suggestion, const char *spelling, const char *name);

/* " (did you mean X?)", or "" */
struct short_text suggestion_text(const struct suggestion *suggestion);
