/* Recognises the usual data sets: whether a file holds records, and the parts of a record. */
#pragma once

#include "base/report.h"
#include "formats/json.h"
#include "formats/text_file.h"

/* Any may be NULL. All belong to the record. */
struct layout {
    json_object *whole; /* text, ids or a batch of them; then no other part counts */

    /* The parts of a conversation, in its order: */
    json_object *system, *tools;
    json_object *history; /* [question, answer] pairs, or messages */
    json_object *turns;   /* messages, exchanges, or strings from each side in turn */
    json_object *prompt, *input;
    json_object *reasoning;
    json_object *answer; /* a string, a message or messages */

    bool is_completion; /* the answer continues the prompt's text, with no markers between */
};

/* False if `record` is in no known layout. One whose fields are blank has a layout with no parts.
 */
bool layout_find(struct layout *layout, json_object *record);

/* The role of a message; NULL for anything else. */
json_object *message_role(json_object *message);

enum file_kind {
    FILE_PLAIN,
    FILE_RECORDS, /* as the name or the first line suggests */
    FILE_ARRAY,   /* one array, though neither does */
};

/* By its name, or else by its first lines. Takes nothing from `file`. Reports a kind that the name
 * does not suggest, and any doubt. */
enum file_kind file_kind_of(const struct text_file *file, struct reporter *reporter);
