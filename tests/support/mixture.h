/* Small random mixtures of experts: a dense layer, then one of experts. */
#pragma once

#include "tests/support/model.h"

/* Any member may be left zero. */
struct mixture {
    bool is_ernie, predicts;       /* DeepSeek, with no prediction layer */
    size_t experts, hidden, width; /* 4, 64 and 32 */
};

struct model *make_mixture(struct mixture sizes);

#define MIXTURE(...) make_mixture((struct mixture){ __VA_ARGS__ })

/* The name of the prediction layer. */
const char *predictor_of(bool is_ernie);
