#include "base/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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

bool matches_any(const char *text, const char *const *globs)
{
    for (; *globs; globs++)
        if (fnmatch(*globs, text, 0) == 0)
            return true;
    return false;
}

/* The bytes in the character at `at`; 0 if it is malformed, or longer than `room`. */
static size_t character_size(const unsigned char *at, size_t room)
{
    static const uint32_t least[] = { 0, 0x80, 0x800, 0x10000 };
    uint32_t point = *at;
    size_t following = 1 + (point >= 0xe0) + (point >= 0xf0);

    if (point < 0x80)
        return 1;
    if (point < 0xc0 || point >= 0xf8 || following >= room)
        return 0;
    point &= 0x3f >> following;
    for (size_t i = 1; i <= following; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (at[i] & 0x3f);
    }
    bool is_surrogate = point >= 0xd800 && point < 0xe000;
    return point < least[following] || point > 0x10ffff || is_surrogate ? 0 : 1 + following;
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
    struct short_text out = { "" };

    if (suggestion->best)
        snprintf(out.text, sizeof out.text, " (did you mean %s?)", suggestion->best);
    return out;
}

size_t utf8_valid_size(const char *bytes, size_t size)
{
    size_t at = 0;

    for (size_t step = 1; step && at < size; at += step)
        step = character_size((const unsigned char *)bytes + at, size - at);
    return at;
}

bool is_utf8(const char *text)
{
    size_t size = strlen(text);
    return utf8_valid_size(text, size) == size;
}

struct short_text size_text(uint64_t bytes)
{
    static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
    struct short_text out;
    double value = (double)bytes;
    size_t unit = 0;

    for (; value >= 1024; unit++)
        value /= 1024;
    int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    snprintf(out.text, sizeof out.text, "%.*f %s", decimals, value, units[unit]);
    return out;
}

struct short_text duration_text(double seconds)
{
    struct short_text out;
    long whole = (long)(seconds + 0.5);

    if (whole < 60)
        snprintf(out.text, sizeof out.text, "%.*f s", seconds < 10, seconds);
    else if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%ld min %02ld s", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%ld h %02ld min", whole / 3600, whole / 60 % 60);
    return out;
}

struct short_text count_text(uint64_t count)
{
    static const char *const units[] = { "", " thousand", " million", " billion", " trillion" };
    struct short_text out;
    double value = (double)count;
    size_t unit = 0;

    for (; value >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1000;
    snprintf(out.text, sizeof out.text, "%.3g%s", value, units[unit]);
    return out;
}

struct short_text hash_text(uint64_t hash)
{
    struct short_text out;

    snprintf(out.text, sizeof out.text, "%016" PRIx64, hash);
    return out;
}

static bool is_control(const char *text)
{
    const unsigned char *at = (const unsigned char *)text;
    return *at < ' ' || *at == 0x7f || (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0);
}

/* A control character is not printed as it is, so it goes between the quotes as $'\x1b'. */
const char *shell_quoted(const char *word, struct arena *arena)
{
    static const char plain[] =
        "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_./-";
    struct text_stream stream;

    if (*word && !word[strspn(word, plain)])
        return word;
    FILE *out = text_stream_open(&stream);
    fputc('\'', out);
    for (const char *at = word; *at; at++) {
        if (*at == '\'')
            fputs("'\\''", out);
        else if (is_control(at) || (at > word && at[-1] == '\xc2' && is_control(at - 1)))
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
