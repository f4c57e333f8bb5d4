/* Finds the tensors of a model's parts, checks their shapes, and joins linears to their inputs. */
#pragma once

#include "src/model/model.h"

/* Binding goes on after a problem, so that one message lists them all. */
struct binder {
    struct model *model;
    const struct architecture *architecture;
    struct arena *arena;
    struct rename renames[MAX_RENAMES]; /* those of the family that the checkpoint follows */
    struct table bound;                 /* by tensor name */
    ARRAY(struct module *) readers;     /* of the norm of the sublayer being bound */
    struct error *err;
};

struct binder binder_make(struct model *model, struct error *err);
void binder_free(struct binder *binder);

/* RoPE's frequencies, which old checkpoints store, count as bound. */
bool is_bound(const struct binder *binder, const char *tensor);

/* Each takes a module's whole name. */
struct module bind_norm(struct binder *binder, const char *name, uint64_t width);
struct module bind_linear(struct binder *binder, const char *name, uint64_t rows, uint64_t cols);

/* `parent` may be empty. */
struct block bind_block(struct binder *binder, const char *parent, const struct block_kind *kind);

/* Fills in both sublayers of the layer of this name and number. */
void bind_layer(struct binder *binder, struct sublayer *sublayers, const char *name, size_t number);
