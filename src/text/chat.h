/* Spells a conversation as the model's chat template roughly would, without running Jinja. */
#pragma once

#include "formats/tokenizer/tokenizer.h"

enum speaker { SPEAKER_NONE, SPEAKER_SYSTEM, SPEAKER_USER, SPEAKER_ASSISTANT, SPEAKER_TOOL };

struct chat {
    struct buffer *text;
    enum speaker speaker; /* of the latest turn */

    const struct markup *markup;
    const struct brackets *turn;
    struct span tools; /* until they are written */
    size_t content_start;
    bool is_in_calls, has_called;
};

/* The token that follows BOS in a chat, or NO_TOKEN. */
uint32_t chat_opener(const struct tokenizer *tokenizer);

/* The chat is appended to `text`. `tools`, which may be empty, goes in its system turn. */
void chat_begin(struct chat *chat, const struct tokenizer *tokenizer, struct span tools,
                struct buffer *text);

/* `role` is the speaker's name in the text; NULL for the usual one. */
void chat_open_turn(struct chat *chat, enum speaker speaker, const char *role);
void chat_add_reasoning(struct chat *chat, struct span reasoning);
void chat_add_content(struct chat *chat, struct span content);
void chat_add_call(struct chat *chat, const char *name, struct span arguments);
void chat_close_turn(struct chat *chat);
