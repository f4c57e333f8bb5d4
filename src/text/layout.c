#include "src/text/layout.h"

#include <string.h>

#include "formats/record_file.h"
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
    return json_object_is_type(json_element(value, 0), json_type_object);
}

static json_object *find_answer(json_object *record)
{
    for (const char *const *key = LIST(ANSWER_KEYS); *key; key++) {
        json_object *value = json_member(record, *key);
        if (json_span(value).size || message_role(value) || message_role(json_element(value, 0)))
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
        if (message_role(json_element(json_member(record, *key), 0)))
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

enum { PROBED_RECORDS = 4, LONGEST_PROBED_LINE = 1 << 20 };

/* Of the first lines, or of the first elements of an array. */
struct tally {
    size_t all, json, strings, lists, known; /* the last: objects in a known layout */
};

static void count_value(struct tally *tally, json_object *value)
{
    struct layout layout;

    tally->json++;
    tally->strings += json_object_is_type(value, json_type_string);
    tally->lists += json_length(value) > 0;
    tally->known += layout_find(&layout, value);
}

static bool skip_line(struct text_file *file)
{
    for (size_t i = 0; i < LONGEST_PROBED_LINE; i++)
        if (text_file_take(file) == '\n')
            return true;
    return false;
}

static void probe_lines(struct text_file *file, struct record_file *records, struct tally *tally)
{
    for (int byte; tally->all < PROBED_RECORDS && (byte = text_file_skip_blanks(file)) != EOF;) {
        tally->all++;
        if (byte != '{' && byte != '[' && byte != '"') {
            if (!skip_line(file))
                return;
        } else if (record_file_next(records) > 0) {
            count_value(tally, records->value);
        }
    }
}

static void probe_array(struct record_file *records, struct tally *tally)
{
    for (int status; tally->all < PROBED_RECORDS && (status = record_file_next(records));) {
        tally->all++;
        if (status < 0)
            return;
        count_value(tally, records->value);
    }
}

/* Any fault of the file is met again when it is read in earnest. */
static struct tally probe(const char *path, enum file_kind kind)
{
    struct error ignored = { 0 };
    struct record_file records = { 0 };
    struct tally tally = { 0 };
    struct text_file file;

    if (text_file_open(&file, path, &ignored) == 0) {
        record_file_open(&records, &file, kind == FILE_ARRAY);
        if (records.is_array)
            probe_array(&records, &tally);
        else if (kind == FILE_RECORDS)
            probe_lines(&file, &records, &tally);
    }
    record_file_close(&records);
    text_file_close(&file);
    return tally;
}

static enum file_kind guess_kind(const char *path, bool *is_doubtful)
{
    struct tally lines = probe(path, FILE_RECORDS);

    /* Not strings alone: a line of prose may be a quotation. */
    if (lines.known + lines.lists && lines.known + lines.lists + lines.strings == lines.all)
        return FILE_RECORDS;
    struct tally array = probe(path, FILE_ARRAY);
    if (array.all && array.known + array.lists + array.strings == array.all)
        return FILE_ARRAY;
    *is_doubtful = lines.known || (lines.all && lines.json == lines.all) || array.json > 1;
    return FILE_PLAIN;
}

enum file_kind file_kind_of(const struct text_file *file, struct reporter *reporter)
{
    bool is_doubtful = false;

    if (text_file_is(file, ".jsonl") || text_file_is(file, ".ndjson") ||
        text_file_is(file, ".json"))
        return FILE_RECORDS;
    enum file_kind kind = guess_kind(file->path, &is_doubtful);
    if (kind != FILE_PLAIN)
        report_note(reporter, "%s: holds JSON records, so each is read as a sample", file->path);
    if (is_doubtful)
        report_warning(reporter,
                       "%s: looks like JSON, but is read as plain text, with its quotes and "
                       "escapes; if it holds records, name it .jsonl or .json",
                       file->path);
    return kind;
}
