#include "src/cli/values.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/report.h"
#include "base/text.h"

/* 0 if the unit is unknown. */
static double unit_bytes(const char *unit)
{
    static const char prefixes[] = "KMGT";
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;

    if (!prefix)
        return !*unit || strcasecmp(unit, "B") == 0;
    bool is_binary = !unit[1] || strcasecmp(unit + 1, "iB") == 0 || strcasecmp(unit + 1, "i") == 0;
    if (!is_binary && strcasecmp(unit + 1, "B") != 0)
        return 0;
    return pow(is_binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
}

int parse_size(const char *flag, const char *text, uint64_t *size, struct error *err)
{
    char *unit;
    double number = strtod(text, &unit);
    double bytes = round(number * unit_bytes(unit + (*unit == ' ')));

    if (unit != text + strspn(text, "0123456789.") || !(bytes >= 1 && bytes < 0x1p62))
        return refuse(err, "%s: '%s' is not a size; write one such as 512M, 4G, 21GiB or 5GB", flag,
                      text);
    *size = (uint64_t)bytes;
    return 0;
}

int parse_count(const char *flag, const char *text, unsigned least, unsigned most, unsigned *count,
                struct error *err)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);

    if (!isdigit((unsigned char)*text) || *end || number < least || number > most)
        return refuse(err, "%s: '%s' is not a whole number from %u to %u", flag, text, least, most);
    *count = (unsigned)number;
    return 0;
}

int parse_name(const char *flag, const char *text, const char *const *names, size_t count,
               struct error *err)
{
    struct name_list known = { 0 };
    struct suggestion suggestion = { .word = text };

    for (size_t i = 0; i < count; i++) {
        if (!names[i])
            continue;
        if (strcasecmp(text, names[i]) == 0)
            return (int)i;
        name_list_add(&known, names[i]);
        suggestion_offer(&suggestion, names[i], names[i]);
    }
    return refuse(err, "%s: '%s' is not one of %s%s", flag, text, known.text,
                  suggestion_text(&suggestion).text);
}

bool is_flag_named(const char *word, const char *name)
{
    return strcspn(word, "=") == strlen(name) && starts_with(word, name);
}
