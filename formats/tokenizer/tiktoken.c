#include "formats/tokenizer/tiktoken.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/input.h"
#include "formats/download.h"

#define KIMI_MODULE "tokenization_kimi"
#define KIMI_CLASS KIMI_MODULE ".TikTokenTokenizer"
#define CONVERT_REMEDY "; put a tokenizer.json for the model beside it"

#define MAX_RANKS_BYTES (64 * MIB)
#define MAX_CLASS_BYTES MIB
enum { MAX_TOKEN_BYTES = 1024 };

#define NO_WORD "[^\\r\\n\\p{L}\\p{N}]?"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
#define KIMI_BRANCHES(han, upper, lower, OR)                                                       \
    han "+" OR NO_WORD upper "*" lower "+" CONTRACTION OR NO_WORD upper "+" lower                  \
        "*" CONTRACTION OR "\\p{N}{1,3}" OR " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" OR "\\s*[\\r\\n]+" OR \
        "\\s+(?!\\S)" OR "\\s+"

/* As the class spells it, with a line for each branch. */
static const char kimi_source[] =
    KIMI_BRANCHES("[\\p{Han}]", "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]",
                  "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]", "\n");

/* Script=Han in Unicode 16. From PCRE2 10.40 on, \p{Han} takes Chinese punctuation too. */
#define HAN                                                                                \
    "\\x{2e80}-\\x{2e99}\\x{2e9b}-\\x{2ef3}\\x{2f00}-\\x{2fd5}\\x{3005}\\x{3007}"          \
    "\\x{3021}-\\x{3029}\\x{3038}-\\x{303b}\\x{3400}-\\x{4dbf}\\x{4e00}-\\x{9fff}"         \
    "\\x{f900}-\\x{fa6d}\\x{fa70}-\\x{fad9}\\x{16fe2}\\x{16fe3}\\x{16ff0}\\x{16ff1}"       \
    "\\x{20000}-\\x{2a6df}\\x{2a700}-\\x{2b739}\\x{2b740}-\\x{2b81d}\\x{2b820}-\\x{2cea1}" \
    "\\x{2ceb0}-\\x{2ebe0}\\x{2ebf0}-\\x{2ee5d}\\x{2f800}-\\x{2fa1d}\\x{30000}-\\x{3134a}" \
    "\\x{31350}-\\x{323af}"

/* PCRE2 has no &&, so these classes list what they lack. */
#define LETTERS_EXCEPT(cases) "[^" cases "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}" HAN "]"
static const char kimi_pattern[] =
    KIMI_BRANCHES("[" HAN "]", LETTERS_EXCEPT("\\p{Ll}"), LETTERS_EXCEPT("\\p{Lu}\\p{Lt}"), "|");

static const char *path_beside(const struct origin *origin, const char *name)
{
    int folder = (int)(last_part(origin->path, '/') - origin->path);
    return arena_printf(origin->arena, "%.*s%s", folder, origin->path, name);
}

/* Whether the branches follow one another, with only Python's quotes and commas between them. */
static bool has_kimi_pattern(struct span code)
{
    const char *at = code.bytes, *end = code.bytes + code.size;

    for (const char *branch = kimi_source; *branch; branch += *branch == '\n') {
        size_t size = strcspn(branch, "\n");
        const char *found = memmem(at, end - at, branch, size);
        if (!found || (branch != kimi_source && found > at + strspn(at, "r\"',| \t\r\n")))
            return false;
        at = found + size;
        branch += size;
    }
    return true;
}

/* A later release could change the pattern and keep the name. */
static int check_class_file(const struct origin *origin)
{
    const char *path = path_beside(origin, KIMI_MODULE ".py");
    size_t size;

    if (!path_exists(path))
        return 0;
    char *code = read_whole_file(path, MAX_CLASS_BYTES, &size, origin->err);
    if (!code)
        return -1;
    bool is_known = has_kimi_pattern((struct span){ code, size });
    free(code);
    if (!is_known)
        return refuse(origin->err,
                      "%s: does not split text by Kimi-K2's pattern, the only one known for "
                      "a " TIKTOKEN_NAME CONVERT_REMEDY,
                      path);
    return 0;
}

static int check_class(json_object *config, const struct origin *origin)
{
    json_object *entry = json_member(json_member(config, "auto_map"), "AutoTokenizer");
    const char *name = json_text(json_length(entry) ? json_element(entry, 0) : entry);

    /* "owner/model--" may come first. */
    if (name && text_is(last_part(name, '-'), KIMI_CLASS))
        return check_class_file(origin);
    if (!name)
        name = json_string(config, "tokenizer_class");
    return refuse(origin->err,
                  "%s: its class %.200s splits text by a pattern that is not known, as only that "
                  "of " KIMI_CLASS " is" CONVERT_REMEDY,
                  origin->path, name ? name : "has no name and");
}

/* Into `token`, which has room for MAX_TOKEN_BYTES. Yields the size, or 0 if it is not base64. */
static size_t decode_base64(struct span text, char *token)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t count = strspn(text.bytes, digits), size = 0;
    uint32_t bits = 0;

    if (count % 4 == 1 || text.size != round_up(count, 4) ||
        count + strspn(text.bytes + count, "=") != text.size || count * 6 / 8 > MAX_TOKEN_BYTES)
        return 0;
    for (size_t i = 0; i < count; i++) {
        bits = bits << 6 | (uint32_t)(strchr(digits, text.bytes[i]) - digits);
        if (i % 4) /* the first of four digits completes no byte */
            token[size++] = (char)(bits >> (6 - i % 4 * 2));
    }
    return size;
}

/* A line is a token in base64 and its rank. Yields the end of the line, or NULL. */
static const char *read_rank(struct vocabulary *vocabulary, const char *line)
{
    char bytes[MAX_TOKEN_BYTES], *end;
    struct span spelled = { line, strcspn(line, " \t\r\n") };
    struct span token = { bytes, decode_base64(spelled, bytes) };
    const char *digits = line + spelled.size + strspn(line + spelled.size, " \t");
    uint32_t rank = vocabulary->entries.count;

    if (!token.size || !strspn(digits, "0123456789") || strtoull(digits, &end, 10) != rank ||
        vocabulary_get(vocabulary, token) != NO_TOKEN)
        return NULL;
    vocabulary_set(vocabulary, token, rank);
    end += strspn(end, " \t");
    return strchr("\r\n", *end) ? end : NULL;
}

static int read_lines(struct vocabulary *vocabulary, struct span text, const struct origin *origin)
{
    const char *at = text.bytes + (starts_with(text.bytes, UTF8_BOM) ? strlen(UTF8_BOM) : 0);

    for (size_t line = 1; at < text.bytes + text.size;) {
        size_t rank = vocabulary->entries.count;
        if (strspn(at, " \t\r\n"))
            line += *at++ == '\n';
        else if (!(at = read_rank(vocabulary, at)))
            return refuse(origin->err,
                          "%s: line %zu is not a new token of at most %d bytes in base64, and then "
                          "the rank %zu" DAMAGE_REMEDY,
                          origin->path, line, MAX_TOKEN_BYTES, rank);
    }
    return 0;
}

static int read_ranks(struct bpe *bpe, const struct origin *origin)
{
    size_t size;
    char *text = read_whole_file(origin->path, MAX_RANKS_BYTES, &size, origin->err);
    bool failed =
        !text || check_download(origin->path, text, MIN(size, DOWNLOAD_PROBE_BYTES), origin->err) ||
        read_lines(&bpe->vocabulary, (struct span){ text, size }, origin);

    free(text);
    bpe->is_tiktoken = bpe->ignores_merges = true;
    for (unsigned byte = 0; !failed && byte < COUNT_OF(bpe->byte_ids); byte++) {
        bpe->byte_ids[byte] =
            vocabulary_get(&bpe->vocabulary, (struct span){ &(char){ (char)byte }, 1 });
        if (bpe->byte_ids[byte] == NO_TOKEN)
            return refuse(origin->err, "%s: has no token for the byte 0x%02x" DAMAGE_REMEDY,
                          origin->path, byte);
    }
    return failed ? -1 : 0;
}

/* That their ids start right after the ranks shows that no line is missing. */
static int read_specials(struct span *specials, size_t first, json_object *config,
                         const struct origin *origin)
{
    json_object *named = json_member(config, "added_tokens_decoder");
    size_t unread = json_members(named) ? json_object_object_length(named) : 0;
    bool has_first = json_member(named, short_printf("%zu", first).text);

    for (size_t i = 0; i < TIKTOKEN_SPECIALS; i++) {
        json_object *token = json_member(named, short_printf("%zu", first + i).text);
        const char *text = json_string(token, "content");
        unread -= text != NULL;
        specials[i] =
            span_of(text ? arena_printf(origin->arena, "%s", text)
                         : arena_printf(origin->arena, "<|reserved_token_%zu|>", first + i));
    }
    if (!has_first || unread)
        return refuse(origin->err,
                      "%s: has %zu tokens, but added_tokens_decoder in tokenizer_config.json does "
                      "not go on from there, with at most %d more; fetch both files again",
                      origin->path, first, TIKTOKEN_SPECIALS);
    return 0;
}

int tiktoken_read(struct bpe *bpe, stage_list *pre, struct span specials[TIKTOKEN_SPECIALS],
                  const struct origin *origin)
{
    const char *config_path = path_beside(origin, "tokenizer_config.json");

    if (!path_exists(config_path))
        return refuse(origin->err,
                      "%s: missing, and so is the tokenizer_config.json that " TIKTOKEN_NAME
                      " needs; copy it from the original model",
                      path_beside(origin, "tokenizer.json"));
    json_object *config = json_load(config_path, origin->err);
    bool failed = !config || check_class(config, origin) || read_ranks(bpe, origin) ||
                  read_specials(specials, bpe->vocabulary.entries.count, config, origin) ||
                  add_word_split(pre, kimi_pattern, origin);

    json_object_put(config);
    return failed ? -1 : 0;
}
