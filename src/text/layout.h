/* Finds the parts of a record, under the names that the usual data sets give them. */
#pragma once

#include "formats/json.h"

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
