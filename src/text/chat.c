#include "src/text/chat.h"

#include "base/text.h"

/* In the text around a message, '@' stands for its role. */
struct turn {
    const char *before, *after;
};

struct markup {
    const char *opener; /* the added token that gives it away */
    const char *start;
    struct turn system, assistant, other;
};

#define CHATML_TURN                       \
    {                                     \
        "<|im_start|>@\n", "<|im_end|>\n" \
    }
#define LLAMA3_TURN                                               \
    {                                                             \
        "<|start_header_id|>@<|end_header_id|>\n\n", "<|eot_id|>" \
    }
#define PLAIN_TURN \
    {              \
        "", "\n"   \
    }

/* Fine-tunes keep the tokens of their base model, so those that bases have come last. */
static const struct markup markups[] = {
    { "<｜User｜>",
      "<｜begin▁of▁sentence｜>",
      { "", "" },
      { "<｜Assistant｜>", "<｜end▁of▁sentence｜>" },
      { "<｜User｜>", "" } },
    { "<|im_start|>", "", CHATML_TURN, CHATML_TURN, CHATML_TURN },
    { "<|start_header_id|>", "<|begin_of_text|>", LLAMA3_TURN, LLAMA3_TURN, LLAMA3_TURN },
    { NULL, "", PLAIN_TURN, PLAIN_TURN, PLAIN_TURN },
};

static const struct markup *markup_for(const struct tokenizer *tokenizer)
{
    const struct markup *markup = markups;

    while (markup->opener && tokenizer_added_id(tokenizer, markup->opener) == NO_TOKEN)
        markup++;
    return markup;
}

uint32_t chat_opener(const struct tokenizer *tokenizer)
{
    const char *opener = markup_for(tokenizer)->opener;
    return opener ? tokenizer_added_id(tokenizer, opener) : NO_TOKEN;
}

/* A string; a list of parts, whose text counts; or null, as in a tool call. */
static bool append_content(struct buffer *out, json_object *message)
{
    json_object *content = json_member(message, "content");

    if (json_span(content).bytes) {
        buffer_append(out, json_span(content));
        return true;
    }
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        struct span text = json_span(json_span(part).bytes ? part : json_member(part, "text"));
        if (text.bytes)
            buffer_append(out, text);
    }
    return content ? json_object_is_type(content, json_type_array)
                   : json_member(message, "tool_calls") != NULL;
}

static bool append_message(struct buffer *out, const struct markup *markup, json_object *message)
{
    const char *role = json_string(message, "role");
    const struct turn *turn = text_is(role, "system")      ? &markup->system
                              : text_is(role, "assistant") ? &markup->assistant
                                                           : &markup->other;

    if (!role)
        return false;
    for (const char *at = turn->before; *at; at++)
        buffer_append(out, *at == '@' ? span_of(role) : (struct span){ at, 1 });
    if (!append_content(out, message))
        return false;
    buffer_append(out, span_of(turn->after));
    return true;
}

int chat_render(const struct tokenizer *tokenizer, json_object *messages,
                const struct record_file *records, struct buffer *out)
{
    const struct markup *markup = markup_for(tokenizer);

    buffer_append(out, span_of(markup->start));
    for (size_t i = 0; i < json_length(messages); i++)
        if (!append_message(out, markup, json_object_array_get_idx(messages, i)))
            return record_refuse(records,
                                 "message %zu lacks a role or content; write it as "
                                 "{\"role\": \"user\", \"content\": \"...\"}",
                                 i + 1);
    return 0;
}
