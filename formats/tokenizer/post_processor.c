#include "formats/tokenizer/post_processor.h"

#include <stdlib.h>

#include "base/text.h"

static bool append_special(id_list *side, json_object *piece, json_object *specials)
{
    const char *name = json_string(json_member(piece, "SpecialToken"), "id");
    json_object *ids = name ? json_member(json_member(specials, name), "ids") : NULL;

    for (size_t i = 0; i < json_length(ids); i++) {
        json_object *id = json_object_array_get_idx(ids, i);
        if (!is_token_id(id))
            return false;
        array_push(side, json_object_get_int64(id));
    }
    return ids != NULL;
}

static int read_template(struct post_processor *post, json_object *json,
                         const struct origin *origin)
{
    json_object *pieces = json_member(json, "single");
    size_t texts = 0;

    if (post->before.count || post->after.count)
        return refuse_unsupported(origin, "second", "TemplateProcessing");
    for (size_t i = 0; i < json_length(pieces); i++) {
        json_object *piece = json_object_array_get_idx(pieces, i);
        if (json_member(piece, "Sequence"))
            texts++;
        else if (!append_special(texts ? &post->after : &post->before, piece,
                                 json_member(json, "special_tokens")))
            return refuse_damaged(origin, "TemplateProcessing token", piece);
    }
    return texts == 1 ? 0 : refuse_unsupported(origin, "TemplateProcessing", json_compact(pieces));
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
int post_processor_read(struct post_processor *post, json_object *json, const struct origin *origin)
{
    const char *type = json_string(json, "type");
    json_object *parts = json_member(json, "processors");

    if (!json || text_is(type, "ByteLevel")) /* it changes only offsets */
        return 0;
    if (text_is(type, "TemplateProcessing"))
        return read_template(post, json, origin);
    if (!text_is(type, "Sequence"))
        return refuse_unsupported(origin, "post-processor", type);
    for (size_t i = 0; i < json_length(parts); i++)
        if (post_processor_read(post, json_object_array_get_idx(parts, i), origin))
            return -1;
    return 0;
}

void post_processor_free(struct post_processor *post)
{
    free(post->before.items);
    free(post->after.items);
}
