#include "src/calibrate/fingerprint.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Changing any of these would orphan the statistics files that users have. */
#define READ_BUDGET (64 * MIB)
#define MOST_PER_TENSOR MIB
enum { MOST_TENSORS_READ = 8192 };

static uint64_t hash_architecture(const struct architecture *sizes)
{
    const struct rope *rope = &sizes->rope;
    double numbers[] = { (double)sizes->depth,
                         (double)sizes->heads,
                         (double)sizes->window,
                         sizes->epsilon,
                         rope->theta,
                         rope->factor,
                         rope->scaling,
                         rope->amplitude,
                         rope->slow_turns,
                         rope->fast_turns,
                         rope->scaling ? rope->original_length : 0,
                         (double)rope->width,
                         sizes->attention_scale,
                         (double)sizes->first_windowed,
                         (double)sizes->routing.picks,
                         (double)sizes->routing.kept_groups,
                         sizes->routing.scale,
                         sizes->routing.normalizes };

    return XXH3_64bits_withSeed(numbers, sizeof numbers,
                                XXH3_64bits(sizes->model_type, strlen(sizes->model_type)));
}

static int hash_tensor(const struct stored_tensor *tensor, size_t count, uint8_t *buffer,
                       uint64_t *hash, struct error *err)
{
    uint64_t name = XXH3_64bits(tensor->name, strlen(tensor->name));
    uint64_t share = MIN(READ_BUDGET / MIN(count, (size_t)MOST_TENSORS_READ), MOST_PER_TENSOR);
    bool is_read = name % count < MOST_TENSORS_READ;
    size_t size = MIN(tensor->size, tensor->shape.rank < 2 ? MOST_PER_TENSOR : is_read * share);
    const char *dtype = dtype_name(tensor->dtype);

    if (input_read(tensor->file, tensor->offset + (tensor->size - size) / 2, buffer, size, err))
        return -1;
    *hash = XXH3_64bits_withSeed(dtype, strlen(dtype), name);
    *hash = XXH3_64bits_withSeed(tensor->shape.dims, tensor->shape.rank * sizeof(uint64_t), *hash);
    *hash = XXH3_64bits_withSeed(buffer, size, *hash);
    return 0;
}

int model_fingerprint(const struct model *model, uint64_t *hash, struct error *err)
{
    const stored_tensor_list *tensors = &model->checkpoint->shards.tensors;
    uint8_t *buffer = allocate(MOST_PER_TENSOR, 1);
    int status = 0;

    *hash = hash_architecture(&model->architecture);
    for (size_t i = 0; i < tensors->count && !status; i++) {
        uint64_t one = 0;
        status = hash_tensor(&tensors->items[i], tensors->count, buffer, &one, err);
        *hash += one; /* a sum, so that the order does not matter */
    }
    free(buffer);
    return status;
}

uint64_t samples_fingerprint(const struct sample_set *samples)
{
    return XXH3_64bits_withSeed(
        samples->ids.items, samples->ids.count * sizeof(uint32_t),
        XXH3_64bits(samples->all.items, samples->all.count * sizeof(struct sample)));
}
