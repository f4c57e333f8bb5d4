#include "formats/side_files.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/input.h"
#include "formats/config.h"
#include "formats/dialects/dialect.h"
#include "formats/download.h"
#include "formats/manifest.h"

enum { MAX_DEPTH = 16, MAX_ENTRIES = 10000 };

/* Left out silently, at any depth: what download tools and desktops keep for themselves. */
static const char *const bookkeeping[] = {
    ".git", ".cache", ".huggingface", ".hfd",        ".requant",           ".msc",       ".mdl",
    ".mv",  "._*",    ".DS_Store",    "__pycache__", ".ipynb_checkpoints", "lost+found", NULL
};

/* Other copies of the weights, at any depth. vLLM would even prefer a "consolidated" one. */
static const char *const other_weights[] = { "consolidated*",
                                             "pytorch_model*.bin*",
                                             "tf_model*.h5*",
                                             "flax_model*.msgpack*",
                                             "*.gguf",
                                             "*.onnx",
                                             "*.onnx_data",
                                             "checkpoint-[0-9]*",
                                             NULL };

/* Safetensors in other subfolders belong to parts such as an audio codec, and are copied. */
static const char *const other_weight_paths[] = { "original/*.safetensors*", "metal/*.bin", NULL };

/* What transformers' Trainer, Accelerate, FSDP and DeepSpeed need to resume, at any depth. It can
 * be several times the model's size. The logs and the arguments are small, and are copied. */
static const char *const training_state[] = { "optimizer*.pt*",
                                              "optimizer*.bin",
                                              "optimizer*.safetensors",
                                              "optimizer_[0-9]*",
                                              "*-optimizer.pt",
                                              "*_optim_states.pt",
                                              "*_model_states.pt",
                                              "scheduler*.pt",
                                              "scheduler*.bin",
                                              "scaler.pt",
                                              "rng_state*.pth",
                                              "random_states_*.pkl",
                                              "sampler*.bin",
                                              "dl_state_dict*.bin",
                                              "custom_checkpoint_*.pkl",
                                              "global_step[0-9]*",
                                              "global_step_[0-9]*",
                                              "pytorch_model_fsdp_[0-9]*",
                                              "zero_to_fp32.py",
                                              NULL };

/* Names DeepSpeed's newest global_step folder. */
#define DEEPSPEED_TAG "latest"

struct search {
    struct side_files *side;
    const char *folder;
    struct table shards;
    ARRAY(const char *) pending, found; /* relative paths of folders and of files */
    size_t entries;
    struct name_list left_out, training, misnamed, dangling;
};

/* At the top of the folder. The output has its own, or would be misdescribed by them. */
static bool is_description(const char *name)
{
    return dialect_described_by(name) ||
           matches_any(name, LIST(CONFIG_NAME, "*.safetensors.index*.json", MANIFEST_NAME,
                                  "quantization_config.json", "recipe.yaml"));
}

bool is_checkpoint_file(const char *name)
{
    return is_shard_name(name) || is_description(name) || is_adapter_file(name);
}

static bool has_file(const struct search *search, const char *parent, const char *name)
{
    return path_exists(arena_printf(&search->side->arena, "%s/%s%s", search->folder, parent, name));
}

static bool is_adapter_weights(const struct search *search, const char *parent, const char *name)
{
    return is_adapter_file(name) && !text_is(name, ADAPTER_CONFIG_NAME) &&
           has_file(search, parent, ADAPTER_CONFIG_NAME);
}

/* No server starts without these, so a bad one stops the run. */
static bool is_tokenizer_file(const char *path)
{
    return matches_any(path, LIST("tokenizer.*", "tokenizer_config.json"));
}

static bool is_dangling(const char *path)
{
    struct stat status;
    return stat(path, &status) && errno == ENOENT;
}

static void consider(struct search *search, const char *parent, const char *name)
{
    struct arena *arena = &search->side->arena;
    const char *path = arena_printf(arena, "%s%s", parent, name);
    const char *whole_path = arena_printf(arena, "%s/%s", search->folder, path);
    bool at_top = !*parent, is_adapter = is_adapter_weights(search, parent, name);

    if (matches_any(name, bookkeeping) || table_get(&search->shards, path) ||
        (at_top && is_description(name)))
        return;
    search->side->has_adapter |= is_adapter;
    if (matches_any(name, training_state) || text_is(path, DEEPSPEED_TAG))
        name_list_add(&search->training, path);
    else if ((at_top && is_shard_name(name) && !is_adapter) || matches_any(name, other_weights) ||
             matches_any(path, other_weight_paths))
        name_list_add(&search->left_out, path);
    else if (!is_utf8(name)) /* The manifest could not list it, nor can a config refer to it. */
        name_list_add(&search->misnamed, path);
    else if (is_dangling(whole_path) && !is_tokenizer_file(path) && !is_adapter_file(name))
        name_list_add(&search->dangling, path);
    else if (is_folder(whole_path))
        array_push(&search->pending, arena_printf(arena, "%s/", path));
    else
        array_push(&search->found, path);
}

static int search_folder(struct search *search, const char *parent, struct error *err)
{
    const char *path = arena_printf(&search->side->arena, "%s/%s", search->folder, parent);
    int depth = 0;

    for (const char *c = parent; *c; c++)
        depth += *c == '/';
    if (depth > MAX_DEPTH)
        return refuse(err, "%s: over %d folders deep; remove the link that leads in a circle", path,
                      MAX_DEPTH);
    const char **names = list_folder(path, &search->side->arena, err);
    if (!names)
        return -1;
    for (; *names; names++, search->entries++)
        consider(search, parent, *names);
    if (search->entries > MAX_ENTRIES + search->shards.count)
        return refuse(err, "%s: over the limit of %d side files; move out what is not the model's",
                      search->folder, MAX_ENTRIES);
    return 0;
}

static int open_side_file(struct search *search, const char *name, struct reporter *reporter,
                          struct error *err)
{
    struct side_files *side = search->side;
    struct side_file *added = &side->files[side->count++];
    char start[DOWNLOAD_PROBE_BYTES];

    added->name = name;
    if (input_open(&added->file, arena_printf(&side->arena, "%s/%s", search->folder, name), err))
        return -1;
    size_t size = MIN(sizeof start, added->file.size);
    if (input_read(&added->file, 0, start, size, err))
        return -1;
    if (is_tokenizer_file(name))
        return check_download(added->file.path, start, size, err);
    if (is_lfs_pointer(start, size))
        report_warning(reporter, "%s is a Git LFS pointer, and is copied as it is",
                       added->file.path);
    return 0;
}

static void report_omissions(const struct search *search, struct reporter *reporter)
{
    if (search->left_out.count)
        report_note(reporter, "left out, as not among the model's shards: %s",
                    search->left_out.text);
    if (search->training.count)
        report_note(reporter, "left out, as training state: %s", search->training.text);
    if (search->misnamed.count)
        report_warning(reporter, "left out, as the name is not UTF-8: %s; rename or copy by hand",
                       search->misnamed.text);
    if (search->dangling.count)
        report_warning(
            reporter,
            "left out, as the link leads to nothing: %s; restore any that the model needs",
            search->dangling.text);
    if (!search->side->has_adapter && has_file(search, "", ADAPTER_CONFIG_NAME))
        report_warning(reporter,
                       "%s/" ADAPTER_CONFIG_NAME " has no adapter_model.safetensors beside it, so "
                       "transformers may fail to load the model; add that file, or if the adapter "
                       "is merged already, remove the config",
                       search->folder);
}

int side_files_open(struct side_files *side, const char *folder, const struct shard_set *shards,
                    struct reporter *reporter, struct error *err)
{
    struct search search = { .side = side, .folder = folder };
    int status = 0;

    for (size_t i = 0; i < shards->count; i++) {
        const struct shard *shard = &shards->shards[i];
        table_add(&search.shards, shard->name, shard);
        table_add(&search.shards, arena_printf(&side->arena, "%s" COMPRESSED_SUFFIX, shard->name),
                  shard);
    }
    array_push(&search.pending, "");
    while (search.pending.count && !status)
        status = search_folder(&search, search.pending.items[--search.pending.count], err);

    size_t count = status ? 0 : search.found.count;
    side->files = arena_allocate(&side->arena, count, sizeof *side->files);
    for (size_t i = 0; i < count && !(status && err->blame == BLAME_SYSTEM); i++)
        status |= open_side_file(&search, search.found.items[i], reporter, err);
    if (!status) {
        shards_report(shards, reporter);
        report_omissions(&search, reporter);
    }
    free(search.pending.items);
    free(search.found.items);
    table_free(&search.shards);
    return status;
}

void side_files_close(struct side_files *side)
{
    for (size_t i = 0; i < side->count; i++)
        input_close(&side->files[i].file);
    arena_free(&side->arena);
}
