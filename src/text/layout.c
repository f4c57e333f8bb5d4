#include "src/text/layout.h"

#include "base/text.h"
#include "formats/tokenizer/component.h"
#include "src/text/fields.h"

/* In each list, the first key that a record has counts. */
#define CONVERSATION_KEYS "conversations", "conversation", "chat", "dialog", "dialogue"
#define PROMPT_KEYS "instruction", "question", "query", "problem", "human", "inputs", "input"
#define INPUT_KEYS "input", "context"
#define ANSWER_KEYS                                                                            \
    "completion", "chosen", "output", "response", "solution", "answer", "assistant", "target", \
        "targets"
#define DOCUMENT_KEYS "content", "document", "article", "sentence"

json_object *message_role(json_object *message)
{
    json_object *role = json_member(message, "role");

    if (!role)
        role = json_member(message, "from");
    return json_text(role) ? role : NULL;
}

static bool is_list_of_objects(json_object *value)
{
    return json_object_is_type(element_at(value, 0), json_type_object);
}

static json_object *find_answer(json_object *record)
{
    for (const char *const *key = LIST(ANSWER_KEYS); *key; key++) {
        json_object *value = json_member(record, *key);
        if (json_span(value).size || message_role(value) || message_role(element_at(value, 0)))
            return value;
    }
    return NULL;
}

static json_object *find_turns(json_object *record)
{
    for (const char *const *key = LIST("messages", CONVERSATION_KEYS); *key; key++)
        if (json_length(json_member(record, *key)))
            return json_member(record, *key);
    for (const char *const *key = LIST("prompt", "input"); *key; key++)
        if (message_role(element_at(json_member(record, *key), 0)))
            return json_member(record, *key);
    return NULL;
}

/* What is a sample with no help from the other fields. */
static json_object *find_whole(json_object *record)
{
    json_object *ids = json_member(record, "input_ids");
    json_object *ready = ids ? ids : json_member(record, "text");
    json_object *messages = json_member(record, "messages");
    json_object *prompt = first_field(record, LIST("prompt"));

    if (ready)
        return ready;
    if (messages && !is_list_of_objects(messages))
        return messages;
    if (find_turns(record) || json_span(prompt).size)
        return NULL;
    return prompt ? prompt : first_field(record, LIST("inputs_pretokenized"));
}

static void find_prompt(struct layout *layout, json_object *record)
{
    json_object *answer = layout->answer;

    layout->prompt = first_string(record, LIST("prompt"));
    if (layout->prompt) {
        layout->is_completion =
            answer && answer == first_string(record, LIST("completion", "chosen"));
        return;
    }
    layout->prompt = first_string(record, LIST(PROMPT_KEYS));
    if (!layout->prompt && !message_role(record))
        layout->prompt = first_string(record, LIST(DOCUMENT_KEYS));
    layout->input = first_string(record, LIST(INPUT_KEYS));
    if (layout->input == layout->prompt)
        layout->input = NULL;
}

bool layout_find(struct layout *layout, json_object *record)
{
    /* A request in a batch for OpenAI's API, or for vLLM's. */
    if (json_member(record, "custom_id") && json_members(json_member(record, "body")))
        record = json_member(record, "body");
    decode_fields(record, LIST("messages", CONVERSATION_KEYS, "history", "tools", "functions"));
    *layout = (struct layout){ .whole = find_whole(record) };
    if (layout->whole)
        return true;

    layout->turns = find_turns(record);
    layout->answer = find_answer(record);
    if (!layout->turns)
        find_prompt(layout, record);
    /* Beside a null text, an answer is only a label. */
    bool has_answer = layout->answer && !has_blank_field(record, LIST("text"));
    if (!layout->turns && !layout->prompt && !has_answer) {
        *layout = (struct layout){ 0 };
        return has_blank_field(record, LIST("input_ids", "text", "messages", "prompt",
                                            "inputs_pretokenized", CONVERSATION_KEYS, PROMPT_KEYS,
                                            ANSWER_KEYS, DOCUMENT_KEYS));
    }
    layout->system = first_string(record, LIST("system", "system_prompt"));
    layout->tools = first_field(record, LIST("tools", "functions"));
    layout->history = first_field(record, LIST("history"));
    layout->reasoning = first_string(record, LIST("reasoning_content", "reasoning"));
    return true;
}
