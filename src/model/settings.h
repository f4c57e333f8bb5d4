/* Reads the values of a config. Reading goes on after a bad one, so that one message lists all. */
#pragma once

#include "formats/json.h"
#include "quant/rope.h"

/* What transformers takes for a key that a family's config leaves out. */
struct usual_value {
    const char *key;
    double value;
};

struct settings {
    json_object *config;
    const char *folder;
    struct error *err;
    const struct usual_value *usual; /* ends in a row with no key; or NULL */
};

/* `otherwise` is 0 for a key that must be there. Leaving one out counts as unsupported, not as
 * wrong: transformers has defaults for them all. */
uint64_t read_size(const struct settings *settings, const char *key, uint64_t otherwise,
                   int64_t most);
double read_real(const struct settings *settings, json_object *object, const char *key,
                 double otherwise, double above);
int64_t read_integer(const struct settings *settings, const char *key, int64_t otherwise);
bool read_flag(const struct settings *settings, json_object *object, const char *key,
               bool otherwise);
json_object *read_list(const struct settings *settings, const char *key); /* or NULL */

/* Of a key's spellings, which end in NULL: the one that the config has, or else the first. */
const char *first_key(const struct settings *settings, const char *const *spellings);

/* Fills in all but the width and the pairing. Returns the factor by which latent attention scales
 * each of its queries and keys, over and above the rope's amplitude. */
double read_rope(struct rope *rope, const struct settings *settings, double usual_theta);

/* The same for the layers with a window, in a family where they have their own. */
void read_local_rope(struct rope *rope, const struct settings *settings);

/* DeepSeek-V4 scales RoPE only in the layers with pools, which have their own base. `rope` has
 * been through read_rope(). */
void read_pooled_ropes(struct rope *rope, struct rope *local, const struct settings *settings);

void check_rope_implemented(const struct rope *rope, const struct settings *settings);

/* In tokens; 0 if the config does not say. */
uint64_t longest_context(json_object *config);

void bad_setting(const struct settings *settings, const char *key, const char *demand);
void not_implemented(const struct settings *settings, const char *key, const char *value);
