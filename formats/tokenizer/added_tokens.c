#include "formats/tokenizer/added_tokens.h"

#include <stdlib.h>
#include <utf8proc.h>

void added_tokens_add(struct added_tokens *tokens, struct span text, struct added_token token)
{
    if (!text.size)
        return;
    vocabulary_set(&tokens->indexes, text, tokens->all.count);
    array_push(&tokens->all, token);
    tokens->is_first_byte[(uint8_t)text.bytes[0]] = true;
    for (size_t i = 0; i < tokens->sizes.count; i++)
        if (tokens->sizes.items[i] == text.size)
            return;
    array_push(&tokens->sizes, text.size);
}

void added_tokens_free(struct added_tokens *tokens)
{
    free(tokens->all.items);
    free(tokens->sizes.items);
    vocabulary_free(&tokens->indexes);
}

static bool is_space(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);

    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Unicode's \w: letters, marks, digits, letter numerals, connectors and the two joiners. */
static bool is_in_word(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);

    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
}

static bool touches_word(struct span text, size_t begin, size_t end)
{
    return (begin && is_in_word(utf8_decode(text, utf8_start(text, begin - 1)))) ||
           (end < text.size && is_in_word(utf8_decode(text, end)));
}

/* The longest token that starts at `at`, or NULL. */
static const struct added_token *token_at(const struct added_tokens *tokens, struct span text,
                                          size_t at, size_t *end)
{
    const struct added_token *longest = NULL;

    *end = at + 1;
    if (!tokens->is_first_byte[(uint8_t)text.bytes[at]])
        return NULL;
    for (size_t i = 0; i < tokens->sizes.count; i++) {
        size_t stop = at + tokens->sizes.items[i];
        if (stop < *end || stop > text.size)
            continue;
        uint32_t index = vocabulary_get(&tokens->indexes, span_between(text, at, stop));
        if (index != NO_TOKEN) {
            longest = &tokens->all.items[index];
            *end = stop;
        }
    }
    return longest;
}

static void cut_out(struct added_search *search, const struct added_token *token, size_t begin,
                    size_t end)
{
    struct span text = search->text;

    while (token->strips_left && begin > search->done &&
           is_space(utf8_decode(text, utf8_start(text, begin - 1))))
        begin = utf8_start(text, begin - 1);
    if (token->strips_right) /* the token before may have stripped further already */
        end = MAX(end, search->done);
    while (token->strips_right && end < text.size && is_space(utf8_decode(text, end)))
        end = utf8_next(text, end);
    search->gap = span_between(text, search->done, MAX(begin, search->done));
    search->id = token->id;
    search->done = end;
}

void added_tokens_next(const struct added_tokens *tokens, struct added_search *search)
{
    while (search->at < search->text.size) {
        size_t begin = search->at;
        const struct added_token *token = token_at(tokens, search->text, begin, &search->at);
        if (token && !(token->is_single_word && touches_word(search->text, begin, search->at))) {
            cut_out(search, token, begin, search->at);
            return;
        }
    }
    search->gap = span_between(search->text, search->done, search->text.size);
    search->id = NO_TOKEN;
}
