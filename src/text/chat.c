#include "src/text/chat.h"

/* In `before`, '@' stands for the name of the role, or of the function that is called. */
struct brackets {
    const char *before, *after;
};

struct markup {
    const char *opener; /* the added token that gives it away */
    const char *start;
    struct brackets system, assistant, other;
    struct brackets calls, call, result; /* of tools */
    const char *call_gap;
};

#define CHATML_TURN "<|im_start|>@\n", "<|im_end|>\n"
#define LLAMA3_TURN "<|start_header_id|>@<|end_header_id|>\n\n", "<|eot_id|>"

/* Fine-tunes keep the tokens of their base model, so those that bases have come last. */
static const struct markup markups[] = {
    {
        .opener = "<｜User｜>",
        .start = "<｜begin▁of▁sentence｜>",
        .system = { "", "" },
        .assistant = { "<｜Assistant｜>", "<｜end▁of▁sentence｜>" },
        .other = { "<｜User｜>", "" },
        .calls = { "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>" },
        .call = { "<｜tool▁call▁begin｜>@<｜tool▁sep｜>", "<｜tool▁call▁end｜>" },
        .result = { "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>" },
        .call_gap = "",
    },
    {
        .opener = "<|im_start|>",
        .start = "",
        .system = { CHATML_TURN },
        .assistant = { CHATML_TURN },
        .other = { CHATML_TURN },
        .calls = { "", "" },
        .call = { "<tool_call>\n{\"name\": \"@\", \"arguments\": ", "}\n</tool_call>" },
        .result = { "<|im_start|>user\n<tool_response>\n", "\n</tool_response><|im_end|>\n" },
        .call_gap = "\n",
    },
    {
        .opener = "<|start_header_id|>",
        .start = "<|begin_of_text|>",
        .system = { LLAMA3_TURN },
        .assistant = { LLAMA3_TURN },
        .other = { LLAMA3_TURN },
        .calls = { "", "" },
        .call = { "{\"name\": \"@\", \"parameters\": ", "}" },
        .result = { "<|start_header_id|>ipython<|end_header_id|>\n\n", "<|eot_id|>" },
        .call_gap = "\n",
    },
    {
        .start = "",
        .system = { "", "\n" },
        .assistant = { "", "\n" },
        .other = { "", "\n" },
        .calls = { "", "" },
        .call = { "{\"name\": \"@\", \"arguments\": ", "}" },
        .result = { "", "\n" },
        .call_gap = "\n",
    },
};

static const char *const usual_roles[] = {
    [SPEAKER_SYSTEM] = "system",
    [SPEAKER_USER] = "user",
    [SPEAKER_ASSISTANT] = "assistant",
    [SPEAKER_TOOL] = "tool",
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

static void put(struct chat *chat, const char *text)
{
    buffer_append(chat->text, span_of(text));
}

static void put_with_name(struct chat *chat, const char *pattern, const char *name)
{
    for (const char *at = pattern; *at; at++)
        buffer_append(chat->text, *at == '@' ? span_of(name) : (struct span){ at, 1 });
}

/* Puts `gap` after the turn's content, if it has any. */
static void separate(struct chat *chat, const char *gap)
{
    if (chat->text->size > chat->content_start)
        put(chat, gap);
}

void chat_begin(struct chat *chat, const struct tokenizer *tokenizer, struct span tools,
                struct buffer *text)
{
    *chat = (struct chat){ .text = text, .markup = markup_for(tokenizer), .tools = tools };
    put(chat, chat->markup->start);
}

static const struct brackets *turn_for(const struct chat *chat, enum speaker speaker)
{
    if (speaker == SPEAKER_SYSTEM)
        return &chat->markup->system;
    if (speaker == SPEAKER_ASSISTANT)
        return &chat->markup->assistant;
    /* A tool's message with no call before it is an ordinary turn. Stored statistics are
     * identified by the ids that this gives. */
    if (speaker == SPEAKER_TOOL && chat->has_called)
        return &chat->markup->result;
    return &chat->markup->other;
}

static void open_turn(struct chat *chat, enum speaker speaker, const char *role)
{
    chat->speaker = speaker;
    chat->turn = turn_for(chat, speaker);
    put_with_name(chat, chat->turn->before, role ? role : usual_roles[speaker]);
    chat->content_start = chat->text->size;
}

void chat_open_turn(struct chat *chat, enum speaker speaker, const char *role)
{
    if (chat->tools.size && speaker != SPEAKER_SYSTEM) {
        open_turn(chat, SPEAKER_SYSTEM, NULL);
        chat_close_turn(chat);
    }
    open_turn(chat, speaker, role);
}

void chat_add_reasoning(struct chat *chat, struct span reasoning)
{
    if (!reasoning.size)
        return;
    put(chat, "<think>\n");
    buffer_append(chat->text, reasoning);
    put(chat, "\n</think>\n\n");
    chat->content_start = chat->text->size;
}

void chat_add_content(struct chat *chat, struct span content)
{
    if (content.size)
        buffer_append(chat->text, content);
}

void chat_add_call(struct chat *chat, const char *name, struct span arguments)
{
    separate(chat, chat->markup->call_gap);
    if (!chat->is_in_calls)
        put(chat, chat->markup->calls.before);
    chat->is_in_calls = chat->has_called = true;
    put_with_name(chat, chat->markup->call.before, name);
    buffer_append(chat->text, arguments.size ? arguments : span_of("{}"));
    put(chat, chat->markup->call.after);
}

void chat_close_turn(struct chat *chat)
{
    if (chat->tools.size) {
        separate(chat, "\n\n");
        put(chat, "<tools>\n");
        buffer_append(chat->text, chat->tools);
        put(chat, "\n</tools>");
        chat->tools.size = 0;
    }
    if (chat->is_in_calls)
        put(chat, chat->markup->calls.after);
    chat->is_in_calls = false;
    put(chat, chat->turn->after);
}
