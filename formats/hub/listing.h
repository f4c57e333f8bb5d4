/* A model's name, and what the hub says that the model holds. Nothing here uses the network. */
#pragma once

#include "base/text.h"

#define HUB_PREFIX "hf://"

#define GATED_REMEDY \
    "ask for access on the model's page, and set HF_TOKEN to a token of that account"

enum { MAX_HUB_FILES = 100000, SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

static inline bool is_hub_name(const char *text)
{
    return starts_with(text, HUB_PREFIX);
}

struct hub_name {
    const char *repository; /* ORG/NAME */
    const char *revision;   /* "main" if none was given */
};

int hub_name_parse(struct hub_name *out, const char *text, struct arena *arena, struct error *err);

struct hub_entry {
    const char *path; /* stays inside the folder that it is joined to */
    uint64_t size;
    const char *hash; /* in hex: the SHA-256 of a large file, and git's blob id of a small one */
};

typedef ARRAY(struct hub_entry) hub_entry_list;

/* Both take an answer of the hub's API, and the model's name for messages. The first returns the
 * commit that a revision stands for, or NULL. The second adds the files of a page of the tree. */
const char *hub_parse_commit(const char *name, struct span answer, struct arena *arena,
                             struct error *err);
int hub_parse_tree(const char *name, struct span answer, hub_entry_list *entries,
                   struct arena *arena, struct error *err);

/* Percent-encodes the text. With `is_path`, its slashes stay. */
const char *url_encoded(const char *text, bool is_path, struct arena *arena);

bool is_hex(const char *text, size_t digits);
