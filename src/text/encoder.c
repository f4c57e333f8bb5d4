#include "src/text/encoder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "formats/config.h"

/* Cutting a text changes only its last few tokens; this many are distrusted. */
enum { UNSETTLED_TOKENS = 1024, USUAL_TOKEN_BYTES = 5 };

static void find_markup(struct encoder *encoder, struct arena *arena)
{
    const id_list *before = &tokenizer_post_processor(encoder->tokenizer)->before;
    struct error ignored = { 0 };
    json_object *config =
        json_load(arena_printf(arena, "%s/" CONFIG_NAME, encoder->folder), &ignored);

    encoder->markup = markup_for(encoder->tokenizer, config_model_type(config));
    json_object_put(config);
    for (size_t i = 0; i < before->count; i++)
        array_push(&encoder->before, before->items[i]);
    /* Gemma 4's chat models leave it to their template. */
    if (!before->count && encoder->markup->needs_start)
        array_push(&encoder->before,
                   tokenizer_added_id(encoder->tokenizer, encoder->markup->start));
}

static int encoder_try_open(struct encoder *encoder, struct error *err)
{
    struct arena arena = { 0 };

    if (!encoder->folder)
        return refuse(err, "a single weights file has no tokenizer.json; give the model's folder");
    const char *path =
        arena_printf(&arena, "%s/%s", encoder->folder, tokenizer_file_in(encoder->folder));
    if (path_exists(path))
        encoder->tokenizer = tokenizer_open(path, err);
    else
        error_add(err, BLAME_INPUT, "%s: missing; copy it from the original model if that has one",
                  path);
    if (encoder->tokenizer)
        find_markup(encoder, &arena);
    arena_free(&arena);
    return encoder->tokenizer ? 0 : -1;
}

int encoder_open(struct encoder *encoder)
{
    if (encoder->tokenizer || encoder_try_open(encoder, encoder->err) == 0)
        return 0;
    struct arena arena = { 0 };
    error_add(encoder->err, BLAME_INPUT,
              "Or give ready input_ids as the text. This makes a sample of each line:\n"
              "  python -c 'import json, sys, transformers; t = transformers.AutoTokenizer"
              ".from_pretrained(sys.argv[1], trust_remote_code=True); [print(json.dumps("
              "{\"input_ids\": t.encode(line)})) for line in sys.stdin]' %s <text.txt "
              ">ids.jsonl",
              encoder->folder ? shell_quoted(encoder->folder, &arena) : "MODEL");
    arena_free(&arena);
    return -1;
}

void encoder_close(struct encoder *encoder)
{
    tokenizer_close(encoder->tokenizer);
    free(encoder->before.items);
    free(encoder->ids.items);
}

size_t encoder_first_try(size_t wanted)
{
    return (wanted + UNSETTLED_TOKENS) * USUAL_TOKEN_BYTES;
}

int encoder_run(struct encoder *encoder, struct span text)
{
    encoder->ids.count = 0;
    if (encoder_open(encoder))
        return -1;
    return tokenizer_encode(encoder->tokenizer, text, &encoder->ids, encoder->err);
}

bool encoder_has_settled(const struct encoder *encoder, size_t wanted)
{
    return encoder->ids.count >= wanted + UNSETTLED_TOKENS;
}

static void insert(id_list *ids, size_t at, const id_list *extra)
{
    if (!extra->count)
        return;
    size_t moved = ids->count - at;
    for (size_t i = 0; i < extra->count; i++)
        array_push(ids, 0);
    memmove(ids->items + at + extra->count, ids->items + at, moved * sizeof *ids->items);
    memcpy(ids->items + at, extra->items, extra->count * sizeof *ids->items);
}

int encoder_finish(struct encoder *encoder, bool may_double_bos)
{
    const id_list *before = &encoder->before;
    id_list *ids = &encoder->ids;
    bool has_bos = ids->count && before->count && ids->items[0] == before->items[0];

    if (!has_bos || may_double_bos)
        insert(ids, 0, before);
    insert(ids, ids->count, &tokenizer_post_processor(encoder->tokenizer)->after);
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= encoder->vocabulary)
            return refuse(encoder->err,
                          "%s/%s: gives id %" PRIu32 ", beyond the model's vocabulary "
                          "of %" PRIu64 "; use the tokenizer that came with the model",
                          encoder->folder, tokenizer_file_in(encoder->folder), ids->items[i],
                          encoder->vocabulary);
    return 0;
}

/* tokenizer_config.json is optional, so `ignored` takes any trouble with it. */
static uint32_t configured_bos(const struct encoder *encoder, struct error *ignored)
{
    struct arena arena = { 0 };
    json_object *config =
        json_load(arena_printf(&arena, "%s/tokenizer_config.json", encoder->folder), ignored);
    json_object *token = json_member(config, "bos_token");
    const char *text = json_text(token) ? json_text(token) : json_string(token, "content");
    uint32_t id = text && json_flag(config, "add_bos_token", false)
                      ? tokenizer_added_id(encoder->tokenizer, text)
                      : NO_TOKEN;

    json_object_put(config);
    arena_free(&arena);
    return id;
}

size_t encoder_openers(struct encoder *encoder, uint32_t *openers)
{
    struct error ignored = { 0 };
    size_t count = 0;

    if (!encoder->tokenizer && encoder_try_open(encoder, &ignored))
        return 0;
    const id_list *before = &encoder->before;
    const char *opener = encoder->markup->opener;
    uint32_t bos = before->count ? before->items[0] : configured_bos(encoder, &ignored);
    uint32_t chat = opener ? tokenizer_added_id(encoder->tokenizer, opener) : NO_TOKEN;
    if (bos != NO_TOKEN && bos < encoder->vocabulary)
        openers[count++] = bos;
    if (chat != NO_TOKEN && chat < encoder->vocabulary && chat != bos)
        openers[count++] = chat;
    return count;
}
