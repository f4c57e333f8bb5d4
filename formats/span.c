#include "formats/span.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

struct span span_of(const char *text)
{
    return (struct span){ text, strlen(text) };
}

struct span span_between(struct span text, size_t begin, size_t end)
{
    return (struct span){ text.bytes + begin, end - begin };
}

bool span_starts_with(struct span text, struct span prefix)
{
    return text.size >= prefix.size && memcmp(text.bytes, prefix.bytes, prefix.size) == 0;
}

void buffer_append(struct buffer *buffer, struct span text)
{
    if (buffer->size + text.size >= buffer->capacity) {
        buffer->capacity = MAX(2 * buffer->capacity, buffer->size + text.size + 1);
        buffer->bytes = must(realloc(buffer->bytes, buffer->capacity));
    }
    memcpy(buffer->bytes + buffer->size, text.bytes, text.size);
    buffer->size += text.size;
    buffer->bytes[buffer->size] = '\0';
}

void buffer_append_byte(struct buffer *buffer, char byte)
{
    buffer_append(buffer, (struct span){ &byte, 1 });
}

struct span buffer_span(const struct buffer *buffer)
{
    return (struct span){ buffer->size ? buffer->bytes : "", buffer->size };
}

static bool is_continuation(struct span text, size_t at)
{
    return at < text.size && ((uint8_t)text.bytes[at] & 0xc0) == 0x80;
}

size_t utf8_start(struct span text, size_t at)
{
    while (at && is_continuation(text, at))
        at--;
    return at;
}

size_t utf8_next(struct span text, size_t at)
{
    do
        at++;
    while (is_continuation(text, at));
    return at;
}

int32_t utf8_decode(struct span text, size_t at)
{
    int32_t character;

    utf8proc_iterate((const uint8_t *)text.bytes + at, (ssize_t)(text.size - at), &character);
    return character;
}
