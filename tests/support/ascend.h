/* Ascend folders, and `verify`. This brings in all the other support. */
#pragma once

#include "tests/support/calibration.h"

#define DESCRIPTION "quant_model_description.json"
#define Q_PROJ "model.layers.0.self_attn.q_proj"
#define K_PROJ "model.layers.0.self_attn.k_proj"
#define DOWN_PROJ "model.layers.0.mlp.down_proj"

#define VERIFY(...) ((const char *const[8]){ "verify", "--json", __VA_ARGS__ })

/* A Qwen2: a Llama with biases on q, k and v. */
struct model *as_qwen2(struct model *llama);

/* Changes only its model_type. */
struct model *of_family(struct model *model, const char *model_type);

struct model *read_ascend(const char *folder);

const char *module_of(const struct tensor *tensor);
struct tensor *part_of(const struct model *model, const char *module, const char *leaf);
void drop_tensor(struct model *model, const char *name);
double row_sum(const struct tensor *codes, size_t row);

/* An I64 deq_scale holds the bits of an F32. */
float deq_scale_at(const struct tensor *deq_scale, size_t row);

/* A folder as msModelSlim's newer writer makes one: static layers have no weight_scale. */
struct foreign {
    struct model *model;
    json_object *description;
};

/* Replaces the projections by random codes of these types, starting with -128. The weights stand
 * for what weight_at() gives. */
struct foreign make_foreign(struct model *floats, const char *attention_type, const char *mlp_type);
void set_type(struct foreign foreign, const char *tensor, const char *type);
void write_foreign(struct foreign foreign, const char *folder);

/* A run of VERIFY() found problems, or none; and these phrases are among the problems, or else
 * among the warnings. Returns its result. */
json_object *expect_verdict(struct run *run, bool is_ok, const char *const *phrases);
#define EXPECT_PROBLEM(words, ...) expect_verdict(REQUANT(words), false, LIST(__VA_ARGS__))
#define EXPECT_DOUBT(words, ...) expect_verdict(REQUANT(words), true, LIST(__VA_ARGS__))
#define EXPECT_SOUND(words) expect_verdict(REQUANT(words), true, NULL)
