/* For tests that run a model. This brings in all the other support. */
#pragma once

#include "tests/support/expect.h"

#define IDS "ids.jsonl"
#define STATS "stats.safetensors"

/* What a calibrated `quantize` keeps in its run folder. */
#define OWN_STATS "out/.requant/statistics.safetensors"
#define WORK "out/.requant/best.work"

#define SAVE_EACH_LAYER "--save-every=0"

/* From "src", on IDS, with any further words. */
#define CALIBRATE(...)                                                                    \
    ((const char *const[24]){ "calibrate", "src", STATS, "--calib", IDS, SAVE_EACH_LAYER, \
                              __VA_ARGS__ })
#define SMOOTH(...)                                                                      \
    ((const char *const[24]){ "quantize", "src", "out", "--calib", IDS, SAVE_EACH_LAYER, \
                              __VA_ARGS__ })
#define BEST(...) SMOOTH("--method", "best", __VA_ARGS__)
#define EVAL(...) ((const char *const[24]){ "eval", "--text", IDS, "src", __VA_ARGS__ })
#define FROM_STATS(...) \
    ((const char *const[24]){ "quantize", "src", "out", "--stats", STATS, __VA_ARGS__ })

/* Random ids below 50, the vocabulary of a LLAMA(). */
void write_ids(size_t samples, size_t length);

/* The model in "src", and 120 tokens in IDS. Returns the model. */
struct model *write_inputs(struct model *source);

/* Knows the lower-case letters, and drops all else. */
void write_letter_tokenizer(void);

struct tensor *weight_of(const struct model *model, const char *module);
void multiply_weight(struct model *model, const char *module, double factor);

/* The format of a layer's tensors, by the scheme's name on the command line. */
const char *stored_scheme(const struct model *output, const char *module);

double number_at(json_object *root, const char *pointer);
bool same_bytes(struct bytes a, struct bytes b);
