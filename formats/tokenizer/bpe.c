#include "formats/tokenizer/bpe.h"

static bool append_as_bytes(const struct bpe *bpe, struct span letter, id_list *ids)
{
    for (size_t i = 0; i < letter.size; i++)
        if (bpe->byte_ids[(uint8_t)letter.bytes[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < letter.size; i++)
        array_push(ids, bpe->byte_ids[(uint8_t)letter.bytes[i]]);
    return true;
}

/* As in the tokenizers library, an unknown character is held back until the next known one, so
 * bytes that follow it get ahead of it. */
static void append_letters(const struct bpe *bpe, struct span word, id_list *ids)
{
    bool owes_unknown = false;

    for (size_t at = 0, end; at < word.size; at = end) {
        end = utf8_next(word, at);
        struct span letter = span_between(word, at, end);
        uint32_t id = vocabulary_get(&bpe->vocabulary, letter);
        bool is_known = id != NO_TOKEN;
        if (!is_known && (append_as_bytes(bpe, letter, ids) || bpe->unknown == NO_TOKEN))
            continue;
        if (owes_unknown && (is_known || !bpe->fuses_unknown))
            array_push(ids, bpe->unknown);
        if (is_known)
            array_push(ids, id);
        owes_unknown = !is_known;
    }
    if (owes_unknown)
        array_push(ids, bpe->unknown);
}

void bpe_encode(struct bpe *bpe, struct span word, id_list *ids)
{
    uint32_t whole = bpe->ignores_merges ? vocabulary_get(&bpe->vocabulary, word) : NO_TOKEN;
    size_t first = ids->count;

    if (whole != NO_TOKEN)
        array_push(ids, whole);
    else
        append_letters(bpe, word, ids);
    if (ids->count > first)
        ids->count = first + merges_apply(&bpe->merges, ids->items + first, ids->count - first);
}

void bpe_free(struct bpe *bpe)
{
    vocabulary_free(&bpe->vocabulary);
    merges_free(&bpe->merges);
}
