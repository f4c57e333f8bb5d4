#include "src/text/conversation.h"

#include <strings.h>

#include "src/text/fields.h"

enum speaker { SPEAKER_NONE, SPEAKER_SYSTEM, SPEAKER_USER, SPEAKER_ASSISTANT, SPEAKER_TOOL };

struct chat {
    struct buffer *text;
    enum speaker speaker; /* of the latest turn */
    const struct markup *markup;
    const struct brackets *turn;
    struct span tools;                /* until they are written, in the system turn */
    size_t turn_start, content_start; /* after the opening marker, and after any reasoning */
    bool is_in_calls, has_called, has_reasoned;
};

static const char *const usual_roles[] = {
    [SPEAKER_SYSTEM] = "system",
    [SPEAKER_USER] = "user",
    [SPEAKER_ASSISTANT] = "assistant",
    [SPEAKER_TOOL] = "tool",
};

static void put(struct chat *chat, const char *text)
{
    buffer_append(chat->text, span_of(text));
}

static void put_value(struct chat *chat, json_object *value)
{
    buffer_append(chat->text, use_text(value));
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

static void begin_turn(struct chat *chat, enum speaker speaker, const char *role)
{
    const struct markup *markup = chat->markup;
    bool is_open = markup->has_system_in_user_turn && chat->speaker == SPEAKER_SYSTEM &&
                   speaker != SPEAKER_ASSISTANT;

    chat->speaker = speaker;
    chat->turn = turn_for(chat, speaker);
    if (!is_open)
        put_with_name(chat, chat->turn->before, role ? role : usual_roles[speaker]);
    chat->turn_start = chat->text->size;
    chat->has_reasoned = false;
    if (speaker == SPEAKER_ASSISTANT && markup->no_reasoning)
        put(chat, markup->no_reasoning);
    chat->content_start = chat->text->size;
}

static void close_turn(struct chat *chat)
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

/* `role` is the speaker's name in the text; NULL for the usual one. */
static void open_turn(struct chat *chat, enum speaker speaker, const char *role)
{
    if (chat->tools.size && speaker != SPEAKER_SYSTEM) {
        begin_turn(chat, SPEAKER_SYSTEM, NULL);
        close_turn(chat);
    }
    begin_turn(chat, speaker, role);
}

static void add_reasoning(struct chat *chat, json_object *reasoning)
{
    if (!reasoning)
        return;
    if (!chat->has_reasoned && chat->text->size == chat->content_start)
        chat->text->size = chat->turn_start; /* takes back `no_reasoning` */
    chat->has_reasoned = true;
    put(chat, chat->markup->reasoning.before);
    put_value(chat, reasoning);
    put(chat, chat->markup->reasoning.after);
    chat->content_start = chat->text->size;
}

#define CONTENT_KEYS "content", "value", "text"

static const struct {
    const char *role;
    enum speaker speaker;
} speakers[] = {
    { "system", SPEAKER_SYSTEM },           { "assistant", SPEAKER_ASSISTANT },
    { "gpt", SPEAKER_ASSISTANT },           { "chatgpt", SPEAKER_ASSISTANT },
    { "bot", SPEAKER_ASSISTANT },           { "model", SPEAKER_ASSISTANT },
    { "bard", SPEAKER_ASSISTANT },          { "bing", SPEAKER_ASSISTANT },
    { "function_call", SPEAKER_ASSISTANT }, { "tool", SPEAKER_TOOL },
    { "function", SPEAKER_TOOL },           { "observation", SPEAKER_TOOL },
};

static enum speaker speaker_of(json_object *message)
{
    const char *role = json_text(message_role(message));

    for (size_t i = 0; role && i < COUNT_OF(speakers); i++)
        if (strcasecmp(role, speakers[i].role) == 0)
            return speakers[i].speaker;
    return SPEAKER_USER;
}

/* These say what a thing is or which call it answers; they are not text for the model. */
static void use_labels(json_object *object)
{
    for (const char *const *key = LIST("type", "id", "tool_call_id", "tool_use_id"); *key; key++)
        mark_used(json_member(object, *key));
}

static void add_call(struct chat *chat, json_object *call)
{
    json_object *function = json_member(call, "function") ? json_member(call, "function") : call;
    json_object *name = json_member(function, "name");

    use_labels(call);
    if (!json_text(name)) {
        put_value(chat, call);
        return;
    }
    struct span arguments =
        use_text(first_field(function, LIST("arguments", "parameters", "input")));

    separate(chat, chat->markup->call_gap);
    if (!chat->is_in_calls)
        put(chat, chat->markup->calls.before);
    chat->is_in_calls = chat->has_called = true;
    put_with_name(chat, chat->markup->call.before, json_text(mark_used(name)));
    buffer_append(chat->text, arguments.size ? arguments : span_of("{}"));
    put(chat, chat->markup->call.after);
}

/* One call, or a list. */
static void add_calls(struct chat *chat, json_object *calls)
{
    if (!json_length(calls))
        add_call(chat, calls);
    for (size_t i = 0; i < json_length(calls); i++)
        add_call(chat, json_element(calls, i));
}

/* A string, or a list of OpenAI's or Anthropic's parts. Pictures and sounds stay unused. */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static void add_content(struct chat *chat, json_object *content)
{
    if (!json_length(content))
        put_value(chat, content);
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_element(content, i);
        const char *type = json_string(part, "type");
        use_labels(part);
        if (json_span(part).bytes)
            put_value(chat, part);
        else if (text_is(type, "tool_use"))
            add_call(chat, part);
        else if (text_is(type, "tool_result"))
            add_content(chat, json_member(part, "content"));
        else if (text_is(type, "thinking"))
            add_reasoning(chat, first_string(part, LIST("thinking", "text")));
        else
            put_value(chat, first_string(part, LIST("text")));
    }
}

static bool add_message(struct chat *chat, json_object *message)
{
    bool is_call = text_is(json_string(message, "from"), "function_call");

    decode_fields(message, is_call ? LIST(CONTENT_KEYS) : LIST("tool_calls", "function_call"));
    json_object *content = first_field(message, LIST(CONTENT_KEYS));
    json_object *calls = first_field(message, LIST("tool_calls", "function_call"));
    json_object *reasoning =
        first_string(message, LIST("reasoning_content", "reasoning", "thinking"));
    if (!content && !calls && !reasoning &&
        !has_blank_field(message, LIST(CONTENT_KEYS, "tool_calls")))
        return false;

    mark_used(message_role(message));
    use_labels(message);
    /* Templates spell a `role` as it is. ShareGPT's `from` has names of its own. */
    open_turn(chat, speaker_of(message), json_string(message, "role"));
    add_reasoning(chat, reasoning);
    if (is_call)
        add_calls(chat, content);
    else
        add_content(chat, content);
    add_calls(chat, calls);
    close_turn(chat);
    return true;
}

static void add_turn(struct chat *chat, enum speaker speaker, json_object *text)
{
    open_turn(chat, speaker, NULL);
    put_value(chat, text);
    close_turn(chat);
}

/* Alpaca's `input` follows its instruction, on a new line. */
static void append_prompt(struct buffer *text, const struct layout *layout)
{
    buffer_append(text, use_text(layout->prompt));
    if (layout->prompt && layout->input)
        buffer_append_byte(text, '\n');
    buffer_append(text, use_text(layout->input));
}

/* The prompt, and the answer if that is a string. */
static void add_exchange(struct chat *chat, const struct layout *layout)
{
    if (layout->prompt || layout->input) {
        open_turn(chat, SPEAKER_USER, NULL);
        append_prompt(chat->text, layout);
        close_turn(chat);
    }
    if (json_span(layout->answer).bytes && chat->speaker != SPEAKER_ASSISTANT) {
        open_turn(chat, SPEAKER_ASSISTANT, NULL);
        add_reasoning(chat, layout->reasoning);
        put_value(chat, layout->answer);
        close_turn(chat);
    }
}

/* One element of a list of turns. */
static bool add_entry(struct chat *chat, json_object *entry)
{
    struct layout exchange;

    if (message_role(entry))
        return add_message(chat, entry);
    if (json_span(entry).bytes) {
        add_turn(chat, chat->speaker == SPEAKER_USER ? SPEAKER_ASSISTANT : SPEAKER_USER, entry);
        return true;
    }
    if (json_length(entry) == 2) {
        add_turn(chat, SPEAKER_USER, json_element(entry, 0));
        add_turn(chat, SPEAKER_ASSISTANT, json_element(entry, 1));
        return true;
    }
    if (!layout_find(&exchange, entry) || !exchange.prompt ||
        !(exchange.answer || has_blank_field(entry, LIST("assistant", "output"))))
        return false;
    if (exchange.system)
        add_turn(chat, SPEAKER_SYSTEM, exchange.system);
    add_exchange(chat, &exchange);
    return true;
}

static int refuse_message(const struct record_file *records, size_t number)
{
    return record_refuse(records,
                         "message %zu lacks a role or content; write it as "
                         "{\"role\": \"user\", \"content\": \"...\"}",
                         number);
}

static int add_turns(struct chat *chat, json_object *turns, const struct record_file *records)
{
    if (message_role(turns) && !add_message(chat, turns))
        return refuse_message(records, 1);
    for (size_t i = 0; i < json_length(turns); i++)
        if (!add_entry(chat, json_element(turns, i)))
            return refuse_message(records, i + 1);
    return 0;
}

static int spell_chat(const struct layout *layout, const struct markup *markup,
                      const struct record_file *records, struct buffer *text)
{
    struct chat chat = { text, .markup = markup, .tools = use_text(layout->tools) };

    put(&chat, chat.markup->start);
    if (layout->system && speaker_of(json_element(layout->turns, 0)) != SPEAKER_SYSTEM)
        add_turn(&chat, SPEAKER_SYSTEM, layout->system);
    if (add_turns(&chat, layout->history, records) || add_turns(&chat, layout->turns, records))
        return -1;
    add_exchange(&chat, layout);
    /* A conversation that has its last word needs no other answer. */
    return chat.speaker == SPEAKER_ASSISTANT ? 0 : add_turns(&chat, layout->answer, records);
}

/* In preference data, `chosen` is often the whole conversation, with the prompt again. */
static bool repeats_prompt(const struct layout *layout)
{
    json_object *last = json_element(layout->turns, json_length(layout->turns) - 1);

    return json_length(layout->answer) && speaker_of(last) != SPEAKER_ASSISTANT &&
           speaker_of(json_element(layout->answer, 0)) != SPEAKER_ASSISTANT;
}

static bool is_plain_text(const struct layout *layout)
{
    if (layout->system || layout->tools || json_length(layout->history) || layout->turns)
        return false;
    if (!layout->answer)
        return true;
    return json_span(layout->answer).bytes && !layout->reasoning &&
           (layout->is_completion || !layout->prompt);
}

int conversation_spell(const struct layout *layout, const struct markup *markup,
                       const struct record_file *records, struct buffer *text)
{
    if (repeats_prompt(layout)) {
        struct layout chosen = { .system = layout->system,
                                 .tools = layout->tools,
                                 .turns = layout->answer };
        return spell_chat(&chosen, markup, records, text);
    }
    if (!is_plain_text(layout))
        return spell_chat(layout, markup, records, text);
    append_prompt(text, layout);
    buffer_append(text, use_text(layout->answer));
    return 0;
}
