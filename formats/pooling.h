/* What an embedding model or a reranker makes of its last hidden states, as its folder says:
 * in sentence-transformers' modules.json, or in config.json as transformers and vLLM read it. */
#pragma once

#include "base/report.h"
#include "formats/checkpoint.h"

enum pooled_tokens { POOL_LAST, POOL_FIRST, POOL_MEAN, POOL_EACH /* an output for every token */ };

enum pooled_output {
    OUTPUT_NONE,
    OUTPUT_VECTOR,
    OUTPUT_SCORES, /* of the `score` linear */
    OUTPUT_LOGITS, /* of the labels' tokens */
    OUTPUT_MARGIN, /* the logit of the second label, "yes", less that of the first, "no" */
};

enum { MAX_LABEL_TOKENS = 256 };

struct pooling {
    enum pooled_output output;
    enum pooled_tokens tokens;
    uint32_t labels[MAX_LABEL_TOKENS];
    size_t label_count;
};

/* OUTPUT_NONE if the folder says nothing. Warns of a module that would follow the pooling. */
int pooling_read(struct pooling *pooling, const struct checkpoint *checkpoint,
                 struct reporter *reporter, struct error *err);

/* Whether a server must be told to give vectors, though the config may name a class that generates.
 */
bool is_embedding_model(const struct checkpoint *checkpoint);
