#include "base/suggestion.h"

#include <ctype.h>
#include <string.h>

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
