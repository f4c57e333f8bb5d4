#include "base/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

bool text_is(const char *text, const char *wanted)
{
    return text && strcmp(text, wanted) == 0;
}

const char *last_part(const char *text, char separator)
{
    const char *found = strrchr(text, separator);
    return found ? found + 1 : text;
}

/* Each tensor's name meets dozens of globs, and most fail at their first character. */
static bool may_match(char glob, char text)
{
    return glob == text || glob == '*' || glob == '?' || glob == '[' || glob == '\\';
}

bool matches_any(const char *text, const char *const *globs)
{
    for (; *globs; globs++)
        if (may_match(**globs, *text) && fnmatch(*globs, text, 0) == 0)
            return true;
    return false;
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

void sort_names(const char **names, size_t count)
{
    if (count)
        qsort(names, count, sizeof *names, by_name);
}

size_t utf8_valid_size(const char *bytes, size_t size)
{
    size_t at = 0;
    int32_t character;

    while (at < size) {
        ssize_t step = 1;
        if ((uint8_t)bytes[at] >= 0x80)
            step = utf8proc_iterate((const uint8_t *)bytes + at, (ssize_t)(size - at), &character);
        if (step < 0)
            break;
        at += step;
    }
    return at;
}

bool is_utf8(const char *text)
{
    size_t size = strlen(text);
    return utf8_valid_size(text, size) == size;
}

struct short_text short_printf(const char *format, ...)
{
    struct short_text out;
    va_list args;

    va_start(args, format);
    vsnprintf(out.text, sizeof out.text, format, args);
    va_end(args);
    return out;
}

struct short_text size_text(uint64_t bytes)
{
    static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
    double value = (double)bytes;
    size_t unit = 0;

    for (; value >= 1024; unit++)
        value /= 1024;
    int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    return short_printf("%.*f %s", decimals, value, units[unit]);
}

struct short_text duration_text(double seconds)
{
    long whole = (long)(seconds + 0.5);

    if (whole < 60)
        return short_printf("%.*f s", seconds < 10, seconds);
    if (whole < 3600)
        return short_printf("%ld min %02ld s", whole / 60, whole % 60);
    return short_printf("%ld h %02ld min", whole / 3600, whole / 60 % 60);
}

struct short_text count_text(uint64_t count)
{
    static const char *const units[] = { "", " thousand", " million", " billion", " trillion" };
    double value = (double)count;
    size_t unit = 0;

    for (; value >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1000;
    return short_printf("%.3g%s", value, units[unit]);
}

struct short_text hash_text(uint64_t hash)
{
    return short_printf("%016" PRIx64, hash);
}

size_t control_size(const char *text)
{
    const unsigned char *at = (const unsigned char *)text;

    if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0)
        return 2;
    return at[0] < ' ' || at[0] == 0x7f ? 1 : 0;
}

/* A control character is not printed as it is, so it goes between the quotes as $'\x1b'. */
const char *shell_quoted(const char *word, struct arena *arena)
{
    static const char plain[] =
        "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_./:@-";
    struct text_stream stream;

    if (*word && !word[strspn(word, plain)])
        return word;
    FILE *out = text_stream_open(&stream);
    fputc('\'', out);
    for (const char *at = word; *at; at++) {
        if (*at == '\'')
            fputs("'\\''", out);
        else if (control_size(at) || (at > word && control_size(at - 1) == 2))
            fprintf(out, "'$'\\x%02x''", (unsigned char)*at);
        else
            fputc(*at, out);
    }
    fputc('\'', out);
    return text_stream_close(&stream, arena);
}

FILE *text_stream_open(struct text_stream *stream)
{
    stream->file = must(open_memstream(&stream->bytes, &stream->size));
    return stream->file;
}

char *text_stream_close(struct text_stream *stream, struct arena *arena)
{
    bool failed = ferror(stream->file);

    failed |= fclose(stream->file) != 0;
    char *text = arena_copy(arena, must(failed ? NULL : stream->bytes), stream->size);
    free(stream->bytes);
    return text;
}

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

enum { LONGEST_NAME = 32 };

/* The fewest insertions, deletions, changes and swaps of neighbours, in either case. */
static size_t edit_distance(const char *a, size_t m, const char *b, size_t n)
{
    size_t cost[LONGEST_NAME + 1][LONGEST_NAME + 1];

    for (size_t i = 0; i <= m; i++)
        for (size_t j = 0; j <= n; j++) {
            cost[i][j] = i + j;
            if (!i || !j)
                continue;
            size_t changed = cost[i - 1][j - 1] +
                             (tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]));
            size_t least = MIN(changed, MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            bool is_swap = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
            cost[i][j] = is_swap ? MIN(least, cost[i - 2][j - 2] + 1) : least;
        }
    return cost[m][n];
}

void suggestion_offer(struct suggestion *suggestion, const char *spelling, const char *name)
{
    size_t typed = strcspn(suggestion->word, "="), length = strlen(spelling),
           dashes = strspn(spelling, "-");

    if (typed > LONGEST_NAME || length > LONGEST_NAME)
        return;
    size_t distance = edit_distance(suggestion->word, typed, spelling, length);
    bool is_abbreviation = typed >= dashes + 3 && strncmp(suggestion->word, spelling, typed) == 0;
    if ((distance <= (length - dashes + 1) / 3 || is_abbreviation) &&
        (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = name;
        suggestion->distance = distance;
    }
}

struct short_text suggestion_text(const struct suggestion *suggestion)
{
    if (!suggestion->best)
        return (struct short_text){ "" };
    return short_printf(" (did you mean %s?)", suggestion->best);
}
