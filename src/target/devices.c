/* The table of devices, and the names that users know them by. */
#include <ctype.h>
#include <string.h>

#include "base/text.h"
#include "src/target/target.h"

static const struct device devices[] = {
    { "300I-Pro", CHIP_310P, 21.02, "300i 300vpro 310p 310p[1-7]" },
    { "300I-Duo", CHIP_310P, 43.24, "duo" },
    { "910A", CHIP_910A, 32, "910 910proa 910prob 910premiuma 300t" },
    { "910B", CHIP_910B, 60.96, "910b1 910b2 910b2c 910b3 910b41 800ia2 800ta2 300ia2 300ta2 a2" },
    { "910B4", CHIP_910B, 29.5, "" },
    { "910C", CHIP_910C, 60.96, "800ia3 800ta3 900a3 a3 91093 91093[0-9][0-9]" },
    { "Z100", CHIP_HYGON_EARLY, 32, "z100l" },
    { "K100", CHIP_HYGON_EARLY, 64, "" },
    { "K100_AI", CHIP_K100_AI, 64, "" },
    { "BW1000", CHIP_BW1000, 64, "" },
    { "BW1100", CHIP_BW1100, 144, "" },
    { "V100", CHIP_VOLTA, 32, "v100s" },
    { "T4", CHIP_TURING, 15, "" },
    { "2080Ti", CHIP_TURING, 11, "" },
    { "A10", CHIP_AMPERE, 22.5, "a10g" },
    { "A30", CHIP_AMPERE, 24, "" },
    { "A40", CHIP_AMPERE, 45, "a6000" },
    { "A100", CHIP_AMPERE, 80, "a800" },
    { "3090", CHIP_AMPERE, 24, "3090ti" },
    { "L4", CHIP_HOPPER, 22.5, "" },
    { "L40S", CHIP_HOPPER, 45, "l40 l20" },
    { "4090", CHIP_HOPPER, 24, "4090d" },
    { "H20", CHIP_HOPPER, 95, "" },
    { "H100", CHIP_HOPPER, 79.6, "h800" },
    { "H200", CHIP_HOPPER, 140, "" },
    { "B200", CHIP_BLACKWELL, 179, "" },
    { "5090", CHIP_BLACKWELL, 31.8, "5090d" },
    { "MI250", CHIP_CDNA2, 64, "mi250x mi210" },
    { "MI300X", CHIP_CDNA3, 192, "mi300" },
    { "MI308X", CHIP_CDNA3, 128, "" },
    { "MI325X", CHIP_CDNA3, 256, "" },
};

/* Names that npu-smi prints, or makers use, for more than one chip. */
static const struct ambiguity {
    const char *name, *assumption;
    enum report_level level;
} ambiguous[] = {
    { "910",
      "--device 910 is taken for a first-generation 910A (32 GB, no BF16); npu-smi also prints "
      "Ascend910 for an Atlas A3 (64 GB), which is --device 910C",
      REPORT_WARNING },
    { "910b",
      "--device 910B is taken for an Atlas A2 chip of 64 GB (910B1 to 910B3); if npu-smi prints "
      "910B with no further digit, it may be a first-generation chip (32 GB, no BF16), which is "
      "--device 910A",
      REPORT_NOTE },
    { "a2", "--device A2 is taken for an Atlas A2 chip of 64 GB; that of 32 GB is --device 910B4",
      REPORT_NOTE },
    { "310p*", "the 310P is taken for a 300I Pro (24 GB); for a Duo, give --device 300I-Duo",
      REPORT_NOTE },
};

/* Words that users put before a name. */
static const char *const makers[] = { "华为",   "昇腾",  "海光", "huawei",  "atlas",
                                      "ascend", "hygon", "dcu",  "nvidia",  "geforce",
                                      "tesla",  "rtx",   "amd",  "instinct" };

/* "Atlas 800I-A2" becomes "800ia2". */
static struct short_text simplified(const char *name)
{
    struct short_text out = { "" };
    size_t length = 0;

    for (const unsigned char *c = (const unsigned char *)name; *c && length + 1 < sizeof out.text;
         c++)
        if (isalnum(*c) || *c >= 0x80)
            out.text[length++] = (char)tolower(*c);
    for (size_t i = 0; i < COUNT_OF(makers); i++)
        if (starts_with(out.text, makers[i]))
            memmove(out.text, out.text + strlen(makers[i]), sizeof out.text - strlen(makers[i]));
    return out;
}

static bool is_named(const struct device *device, struct suggestion *wanted)
{
    struct short_text name = simplified(device->name), aliases;
    bool is_found = text_is(name.text, wanted->word);

    suggestion_offer(wanted, name.text, device->name);
    snprintf(aliases.text, sizeof aliases.text, "%s", device->aliases);
    for (char *rest = aliases.text; rest && *rest;) {
        const char *alias = strsep(&rest, " ");
        is_found |= matches_any(wanted->word, LIST(alias));
        suggestion_offer(wanted, alias, device->name);
    }
    return is_found;
}

int target_set_device(struct target *target, const char *name, struct error *err)
{
    struct short_text plain = simplified(name);
    struct suggestion wanted = { .word = plain.text };
    struct arena arena = { 0 };
    const char *known = NULL;

    target->ambiguity = NULL;
    for (size_t i = 0; i < COUNT_OF(ambiguous); i++)
        if (matches_any(plain.text, LIST(ambiguous[i].name)))
            target->ambiguity = &ambiguous[i];
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        if (is_named(&devices[i], &wanted)) {
            target->device = &devices[i];
            return 0;
        }
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        known = known ? arena_printf(&arena, "%s, %s", known, devices[i].name) : devices[i].name;
    error_add(err, BLAME_INPUT, "--device: '%s' is not a known device%s; name the nearest of %s",
              name, suggestion_text(&wanted).text, known);
    arena_free(&arena);
    return -1;
}

void target_report_assumption(const struct target *target, struct reporter *reporter)
{
    if (target->ambiguity)
        reporter->message(reporter, target->ambiguity->level, target->ambiguity->assumption);
}
