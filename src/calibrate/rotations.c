#include "src/calibrate/rotations.h"

#include <math.h>
#include <stdlib.h>

#include "quant/layer_math.h"
#include "src/model/products.h"

static const struct tensor *norm_bias_in(const struct model *model, enum space space)
{
    for (size_t i = 0; i < model->inputs.count; i++) {
        const struct linear_input *input = model->inputs.items[i];
        if (input->space == space && is_normed(input) && input->producer->bias)
            return input->producer->bias;
    }
    return space == SPACE_STREAM ? model->final_norm.bias : NULL;
}

/* A tensor that we do not run may use the stream in a way that cannot be rotated. */
static const char *stream_obstacle(const struct model *model)
{
    const struct tensor *tensor =
        model->unbound ? model->unbound : norm_bias_in(model, SPACE_STREAM);

    if (model->architecture.family->has_output_norms)
        return "a norm after each block";
    if (tensor)
        return tensor->name;
    if (model->score.linear)
        return model->score.linear->tensor->name;
    return model->gives_states ? "hidden states as the model's output" : NULL;
}

struct rotations rotations_choose(struct model *model)
{
    const struct architecture *sizes = &model->architecture;
    const char *obstacle = stream_obstacle(model);
    /* An output gate acts on single channels, and normed values may be the keys too. */
    bool has_fixed_values = sizes->family->has_output_gate || sizes->family->has_value_norm;
    size_t widths[SPACE_COUNT] = {
        [SPACE_STREAM] = obstacle ? 0 : sizes->hidden,
        [SPACE_VALUES] = has_fixed_values ? 0 : sizes->value_width,
        [SPACE_QUERY_LATENT] = norm_bias_in(model, SPACE_QUERY_LATENT) ? 0 : sizes->q_rank,
    };
    struct rotations rotations = { .obstacle = obstacle };

    for (enum space space = 0; space < SPACE_COUNT; space++)
        if (widths[space])
            rotations.of[space] =
                rotation_make(widths[space], space,
                              arena_allocate(&model->arena, 2 * widths[space], sizeof(float)));
    return rotations;
}

/* A channel that is scaled far from the others would decide the RMS, or be lost in rounding. */
#define MOST_STREAM_SCALE 4.0f

static void limit_scales(float *scales, size_t width)
{
    double logarithms = 0;
    size_t count = 0;

    for (size_t i = 0; i < width; i++)
        if (isnormal(scales[i])) {
            logarithms += logf(fabsf(scales[i]));
            count++;
        }
    float middle = (float)exp(logarithms / (double)MAX(count, 1));
    for (size_t i = 0; i < width; i++) {
        float size = isnan(scales[i]) ? middle : fabsf(scales[i]);
        scales[i] = copysignf(
            fminf(fmaxf(size, middle / MOST_STREAM_SCALE), middle * MOST_STREAM_SCALE), scales[i]);
    }
}

int find_stream_scales(const struct model *model, const double *energies, struct reader *reader,
                       float *scales, float *level, struct error *err)
{
    const struct module *own =
        model->mtp->final_norm.weight ? &model->mtp->final_norm : &model->final_norm;
    size_t width = model->architecture.hidden;
    float *shared = allocate_floats(width);
    double before = 0, after = 0;
    bool failed =
        read_norm(reader, own, scales, err) || read_norm(reader, &model->final_norm, shared, err);

    for (size_t i = 0; i < width && !failed; i++)
        scales[i] /= shared[i];
    free(shared);
    if (failed)
        return -1;
    limit_scales(scales, width);
    for (size_t i = 0; i < width; i++) {
        before += energies[i];
        after += energies[i] * scales[i] * scales[i];
    }
    *level = after > 0 ? (float)sqrt(after / before) : 1;
    scale_all(scales, width, 1 / *level);
    return 0;
}

const struct rotation *rotation_of(const struct rotations *rotations, enum space space)
{
    return rotations && rotations->of[space].width ? &rotations->of[space] : NULL;
}

int basis_open(struct basis *basis, const struct rotations *rotations,
               const struct linear_input *input, struct reader *reader, struct error *err)
{
    *basis = (struct basis){ rotation_of(rotations, input->space), NULL };
    if (!basis->rotation || !is_normed(input))
        return 0;
    basis->absorbed = allocate_floats(input->width);
    if (read_norm(reader, input->producer, basis->absorbed, err))
        return -1;
    for (size_t i = 0; input->space == SPACE_STREAM && rotations->stream_scales && i < input->width;
         i++)
        basis->absorbed[i] /= rotations->stream_scales[i];
    return 0;
}

void basis_close(struct basis *basis)
{
    free(basis->absorbed);
    *basis = (struct basis){ 0 };
}

void basis_apply(const struct basis *basis, float *row, size_t width, float *scratch)
{
    if (basis->absorbed)
        multiply_each(row, row, basis->absorbed, width);
    if (basis->rotation)
        rotate_runs(basis->rotation, row, width, scratch);
}
