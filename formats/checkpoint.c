#include "formats/checkpoint.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "formats/dialects/pairing.h"
#include "formats/hub/hub.h"
#include "formats/run_folder.h"

/* In a Hugging Face cache, models--ORG--NAME/refs/main names the snapshot that is the model. */
static const char *find_folder(struct checkpoint *checkpoint, struct error *err)
{
    struct arena *arena = &checkpoint->arena;
    const char *path = checkpoint->path, *reference = arena_printf(arena, "%s/refs/main", path);
    size_t size;

    if (!path_exists(reference) || !is_folder(arena_printf(arena, "%s/snapshots", path)))
        return path;
    char *commit = read_whole_file(reference, KIB, &size, err);
    if (!commit)
        return NULL;
    path = arena_printf(arena, "%s/snapshots/%.*s", path, (int)strcspn(commit, " \r\n"), commit);
    free(commit);
    return path;
}

int checkpoint_read_config(struct checkpoint *checkpoint, struct error *err)
{
    struct arena *arena = &checkpoint->arena;
    const char *folder = checkpoint->folder;
    const char *path = arena_printf(arena, "%s/" CONFIG_NAME, folder);

    if (path_exists(path)) {
        checkpoint->config = json_load(path, err);
        checkpoint->shards.stated = json_string(checkpoint->config, "transformers_weights");
        return checkpoint->config ? 0 : -1;
    }
    return check_run_finished(folder, err);
}

struct checkpoint *checkpoint_locate(const char *path, struct error *err)
{
    struct checkpoint *checkpoint = allocate(1, sizeof *checkpoint);

    checkpoint->path = without_closing_slashes(path, &checkpoint->arena);
    if (!is_folder(hub_local_path(path)))
        return checkpoint;
    checkpoint->folder = is_hub_name(path) ? hub_local_path(path) : find_folder(checkpoint, err);
    if (checkpoint->folder)
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

int checkpoint_assemble(struct checkpoint *checkpoint, struct error *err)
{
    tensor_list *tensors = &checkpoint->tensors;

    if (pair_tensors(tensors, &checkpoint->shards, &checkpoint->dialect, &checkpoint->arena, err))
        return -1;
    for (size_t i = 0; i < tensors->count; i++)
        table_add(&checkpoint->by_name, tensors->items[i].name, &tensors->items[i]);
    return 0;
}

static int open_files(struct checkpoint *checkpoint, struct error *err)
{
    if (!checkpoint->folder)
        return shards_open_file(&checkpoint->shards, checkpoint->path, err);
    if (checkpoint_read_config(checkpoint, err) ||
        dialect_read(&checkpoint->dialect, checkpoint->folder, checkpoint->config, err))
        return -1;
    return shards_open_folder(&checkpoint->shards, checkpoint->folder, err);
}

struct checkpoint *checkpoint_open(const char *path, struct error *err)
{
    struct checkpoint *checkpoint = checkpoint_locate(path, err);

    if (checkpoint && !open_files(checkpoint, err) && !checkpoint_assemble(checkpoint, err))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    table_free(&checkpoint->by_name);
    free(checkpoint->tensors.items);
    shards_close(&checkpoint->shards);
    dialect_close(&checkpoint->dialect);
    json_object_put(checkpoint->config);
    arena_free(&checkpoint->arena);
    free(checkpoint);
}

static uint64_t bytes_in(const struct checkpoint *checkpoint, enum dtype dtype)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        if (checkpoint->tensors.items[i].data->dtype == dtype)
            bytes += checkpoint->tensors.items[i].data->size;
    return bytes;
}

enum dtype checkpoint_half_dtype(const struct checkpoint *checkpoint)
{
    enum dtype stated = config_dtype(checkpoint->config);

    if (is_half(stated))
        return stated;
    return bytes_in(checkpoint, DTYPE_F16) > bytes_in(checkpoint, DTYPE_BF16) ? DTYPE_F16
                                                                              : DTYPE_BF16;
}

enum dtype checkpoint_dtype(const struct checkpoint *checkpoint)
{
    enum dtype stated = config_dtype(checkpoint->config);

    if (stated)
        return stated;
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        if (checkpoint->tensors.items[i].scale || is_half(checkpoint->tensors.items[i].data->dtype))
            return checkpoint_half_dtype(checkpoint);
    return DTYPE_F32;
}

uint64_t checkpoint_parameters(const struct checkpoint *checkpoint)
{
    uint64_t parameters = 0;

    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        parameters += shape_elements(checkpoint->tensors.items[i].shape);
    return parameters;
}

uint64_t checkpoint_bytes(const struct checkpoint *checkpoint)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < checkpoint->shards.tensors.count; i++)
        bytes += checkpoint->shards.tensors.items[i].size;
    return bytes;
}

bool checkpoint_exceeds_memory(const struct checkpoint *checkpoint)
{
    return checkpoint_bytes(checkpoint) > host_memory();
}

void checkpoint_spare_cache(const struct checkpoint *checkpoint)
{
    if (!checkpoint_exceeds_memory(checkpoint))
        return;
    for (size_t i = 0; i < checkpoint->shards.count; i++) {
        const struct input_file *file = &checkpoint->shards.shards[i].file;
        input_advise(file, 0, file->size, POSIX_FADV_DONTNEED);
    }
}

int checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err)
{
    for (size_t i = 0; i < checkpoint->shards.count; i++)
        if (input_check_unchanged(&checkpoint->shards.shards[i].file, err))
            return -1;
    return 0;
}
