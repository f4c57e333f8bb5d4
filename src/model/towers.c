#include "src/model/towers.h"

#include <math.h>

#include "formats/config.h"

/* With these, no tensor has 2^62 elements. */
enum { MAX_TOWER_WIDTH = 1 << 16, MAX_TOWER_DEPTH = 1024, MAX_SIDE = 64, MAX_TOWER_RANK = 5 };

/* Indexes of a tower's sizes. If one is 0, the tower lacks what has it. */
enum size {
    END,
    ONE,
    TWO,
    THREE,
    DEPTH,
    HIDDEN,
    QKV, /* three times that */
    MLP,
    HEAD,
    QUERIES,
    KEYS,
    CHANNELS, /* of an image */
    PATCH,
    FRAMES,
    PIXELS, /* the values of a patch */
    POSITIONS,
    GRID_ROWS,
    GRID_COLS,
    MERGE,  /* the side of a square of patches that become one token */
    MERGED, /* their values */
    PROJECTOR_IN,
    PROJECTOR_MID,
    PROJECTOR_OUT,
    TEXT, /* the width of the text model's states */
    DEEPSTACK,
    OPTIONAL, /* of vectors that the config may turn on */
    SIZE_COUNT,
};

/* A module has a weight, and may have a bias for each row. A parameter is named as it stands. */
enum holds { WEIGHT, WEIGHT_AND_BIAS, PARAMETER };

struct tower_part {
    const char *name;
    enum holds holds;
    enum size dims[MAX_TOWER_RANK];
};

struct tower_group {
    const char *name;
    const struct tower_part *parts; /* ends in one with no name */
    enum size count;                /* of numbered copies; END for one that has no number */
};

enum { MAX_GROUPS = 3 };

struct tower {
    /* `vision` has vision_config, and `whole` the config. The defaults are transformers'. */
    void (*read)(uint64_t *of, const struct settings *vision, const struct settings *whole);
    struct tower_group groups[MAX_GROUPS];
};

#define PARTS(...) ((const struct tower_part[]){ __VA_ARGS__, { 0 } })

static void lacks_table(const struct settings *settings, const char *key)
{
    error_add(settings->err, BLAME_INPUT,
              "%s/" CONFIG_NAME ": its %s calls for a tower whose tensors requant does not know",
              settings->folder, key);
}

static uint64_t read_width(const struct settings *settings, const char *const *keys,
                           uint64_t otherwise)
{
    return read_size(settings, first_key(settings, keys), otherwise, MAX_TOWER_WIDTH);
}

struct encoder {
    uint64_t depth, hidden, mlp, patch;
};

/* What every tower has, under any of its spellings. */
static void read_encoder(uint64_t *of, const struct settings *vision, struct encoder usual)
{
    const char *depth_key =
        first_key(vision, LIST("vt_num_hidden_layers", "depth", "layers", "num_hidden_layers"));

    of[DEPTH] = read_size(vision, depth_key, usual.depth, MAX_TOWER_DEPTH);
    of[HIDDEN] = read_width(vision, LIST("vt_hidden_size", "width", "hidden_size"), usual.hidden);
    of[QKV] = 3 * of[HIDDEN];
    of[MLP] = read_width(vision, LIST("vt_intermediate_size", "intermediate_size"), usual.mlp);
    of[CHANNELS] =
        read_size(vision, first_key(vision, LIST("in_channels", "num_channels")), 3, MAX_SIDE);
    of[PATCH] = read_size(vision, "patch_size", usual.patch, MAX_SIDE);
    of[PIXELS] = of[CHANNELS] * of[PATCH] * of[PATCH];
}

static uint64_t read_patch_count(const uint64_t *of, const struct settings *vision,
                                 uint64_t usual_side)
{
    uint64_t side = read_width(vision, LIST("image_size"), usual_side) / of[PATCH];

    return side * side;
}

static void read_merger(uint64_t *of, const struct settings *vision, uint64_t usual_out)
{
    of[FRAMES] = read_size(vision, "temporal_patch_size", 2, MAX_SIDE);
    of[MERGE] = read_size(vision, "spatial_merge_size", 2, MAX_SIDE);
    of[MERGED] = of[HIDDEN] * of[MERGE] * of[MERGE];
    of[PROJECTOR_OUT] = read_width(vision, LIST("out_hidden_size"), usual_out);
}

/* ---- Qwen3-VL and Qwen3.5. A deepstack merger feeds one of the first text layers. ---- */

static void read_qwen(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    json_object *deepstack = read_list(vision, "deepstack_visual_indexes");
    bool has_deepstack = starts_with(json_string(whole->config, "model_type"), "qwen3_vl");

    read_encoder(of, vision, (struct encoder){ 27, 1152, 4304, 16 });
    read_merger(of, vision, 3584);
    of[POSITIONS] = read_width(vision, LIST("num_position_embeddings"), 2304);
    if (has_deepstack)
        of[DEEPSTACK] = deepstack ? MIN(json_length(deepstack), MAX_TOWER_DEPTH) : 3;
}

// clang-format off
const struct tower qwen_tower = { read_qwen, {
    { "model.visual", .parts = PARTS(
        { "patch_embed.proj",  WEIGHT_AND_BIAS, { HIDDEN, CHANNELS, FRAMES, PATCH, PATCH } },
        { "pos_embed",         WEIGHT,          { POSITIONS, HIDDEN } },
        { "merger.norm",       WEIGHT_AND_BIAS, { HIDDEN } },
        { "merger.linear_fc1", WEIGHT_AND_BIAS, { MERGED, MERGED } },
        { "merger.linear_fc2", WEIGHT_AND_BIAS, { PROJECTOR_OUT, MERGED } }) },
    { "model.visual.blocks", .count = DEPTH, .parts = PARTS(
        { "norm1",          WEIGHT_AND_BIAS, { HIDDEN } },
        { "attn.qkv",       WEIGHT_AND_BIAS, { QKV, HIDDEN } },
        { "attn.proj",      WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "norm2",          WEIGHT_AND_BIAS, { HIDDEN } },
        { "mlp.linear_fc1", WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.linear_fc2", WEIGHT_AND_BIAS, { HIDDEN, MLP } }) },
    { "model.visual.deepstack_merger_list", .count = DEEPSTACK, .parts = PARTS(
        { "norm",       WEIGHT_AND_BIAS, { MERGED } },
        { "linear_fc1", WEIGHT_AND_BIAS, { MERGED, MERGED } },
        { "linear_fc2", WEIGHT_AND_BIAS, { PROJECTOR_OUT, MERGED } }) },
} };
// clang-format on

/* ---- SigLIP, in Idefics3 and Gemma 3 ---- */

static void read_idefics(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    uint64_t merge = read_size(whole, "scale_factor", 2, MAX_SIDE);

    read_encoder(of, vision, (struct encoder){ 12, 1152, 3072, 32 });
    of[POSITIONS] = read_patch_count(of, vision, 224);
    of[MERGED] = of[HIDDEN] * merge * merge;
}

static void read_gemma3(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    read_encoder(of, vision, (struct encoder){ 12, 768, 3072, 16 });
    of[POSITIONS] = read_patch_count(of, vision, 224);
    if (read_flag(vision, vision->config, "vision_use_head", true))
        lacks_table(whole, "vision_use_head");
}

// clang-format off
static const struct tower_part siglip_ends[] = {
    { "embeddings.patch_embedding",    WEIGHT_AND_BIAS, { HIDDEN, CHANNELS, PATCH, PATCH } },
    { "embeddings.position_embedding", WEIGHT,          { POSITIONS, HIDDEN } },
    { "post_layernorm",                WEIGHT_AND_BIAS, { HIDDEN } },
    { 0 },
};

static const struct tower_part siglip_layer[] = {
    { "layer_norm1",        WEIGHT_AND_BIAS, { HIDDEN } },
    { "self_attn.q_proj",   WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
    { "self_attn.k_proj",   WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
    { "self_attn.v_proj",   WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
    { "self_attn.out_proj", WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
    { "layer_norm2",        WEIGHT_AND_BIAS, { HIDDEN } },
    { "mlp.fc1",            WEIGHT_AND_BIAS, { MLP, HIDDEN } },
    { "mlp.fc2",            WEIGHT_AND_BIAS, { HIDDEN, MLP } },
    { 0 },
};

const struct tower idefics_tower = { read_idefics, {
    { "model.vision_model", .parts = siglip_ends },
    { "model.vision_model.encoder.layers", .count = DEPTH, .parts = siglip_layer },
    { "model.connector", .parts = PARTS({ "modality_projection.proj", WEIGHT, { TEXT, MERGED } }) },
} };

const struct tower gemma3_tower = { read_gemma3, {
    { "vision_tower.vision_model", .parts = siglip_ends },
    { "vision_tower.vision_model.encoder.layers", .count = DEPTH, .parts = siglip_layer },
    { "multi_modal_projector", .parts = PARTS(
        { "mm_soft_emb_norm",           WEIGHT,    { HIDDEN } },
        { "mm_input_projection_weight", PARAMETER, { HIDDEN, TEXT } }) },
} };
// clang-format on

/* ---- Gemma 4 ---- */

static void read_gemma4(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    read_encoder(of, vision, (struct encoder){ 16, 768, 3072, 16 });
    of[HEAD] = read_width(vision, LIST("head_dim"), 64);
    of[QUERIES] = of[HEAD] * read_width(vision, LIST("num_attention_heads"), 12);
    of[KEYS] = of[HEAD] * read_width(vision, LIST("num_key_value_heads"), 12);
    of[POSITIONS] = read_width(vision, LIST("position_embedding_size"), 10240);
    of[OPTIONAL] = read_flag(vision, vision->config, "standardize", false) ? of[HIDDEN] : 0;
    if (read_flag(vision, vision->config, "use_clipped_linears", false))
        lacks_table(whole, "use_clipped_linears");
}

// clang-format off
const struct tower gemma4_tower = { read_gemma4, {
    { "model.vision_tower", .parts = PARTS(
        { "patch_embedder.input_proj",               WEIGHT,    { HIDDEN, PIXELS } },
        { "patch_embedder.position_embedding_table", PARAMETER, { TWO, POSITIONS, HIDDEN } },
        { "std_bias",                                PARAMETER, { OPTIONAL } },
        { "std_scale",                               PARAMETER, { OPTIONAL } }) },
    { "model.vision_tower.encoder.layers", .count = DEPTH, .parts = PARTS(
        { "input_layernorm",            WEIGHT, { HIDDEN } },
        { "self_attn.q_proj.linear",    WEIGHT, { QUERIES, HIDDEN } },
        { "self_attn.k_proj.linear",    WEIGHT, { KEYS, HIDDEN } },
        { "self_attn.v_proj.linear",    WEIGHT, { KEYS, HIDDEN } },
        { "self_attn.o_proj.linear",    WEIGHT, { HIDDEN, QUERIES } },
        { "self_attn.q_norm",           WEIGHT, { HEAD } },
        { "self_attn.k_norm",           WEIGHT, { HEAD } },
        { "post_attention_layernorm",   WEIGHT, { HIDDEN } },
        { "pre_feedforward_layernorm",  WEIGHT, { HIDDEN } },
        { "mlp.gate_proj.linear",       WEIGHT, { MLP, HIDDEN } },
        { "mlp.up_proj.linear",         WEIGHT, { MLP, HIDDEN } },
        { "mlp.down_proj.linear",       WEIGHT, { HIDDEN, MLP } },
        { "post_feedforward_layernorm", WEIGHT, { HIDDEN } }) },
    { "model.embed_vision", .parts = PARTS({ "embedding_projection", WEIGHT, { TEXT, HIDDEN } }) },
} };
// clang-format on

/* ---- Kimi's MoonViT ---- */

static void read_kimi(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    uint64_t kernel[2] = { 2, 2 };
    json_object *stated = read_list(vision, "merge_kernel_size");

    read_encoder(of, vision, (struct encoder){ 27, 1152, 4304, 14 });
    of[GRID_ROWS] = read_width(vision, LIST("init_pos_emb_height", "pos_emb_height"), 64);
    of[GRID_COLS] = read_width(vision, LIST("init_pos_emb_width", "pos_emb_width"), 64);
    if (stated && (json_counts(stated, kernel, 2) != 2 || MAX(kernel[0], kernel[1]) > MAX_SIDE))
        bad_setting(whole, "merge_kernel_size", "two sides of at most 64");
    of[MERGED] = of[HIDDEN] * kernel[0] * kernel[1];
}

// clang-format off
const struct tower kimi_tower = { read_kimi, {
    { "vision_tower", .parts = PARTS(
        { "patch_embed.proj",        WEIGHT_AND_BIAS, { HIDDEN, CHANNELS, PATCH, PATCH } },
        { "patch_embed.pos_emb",     WEIGHT,          { GRID_ROWS, GRID_COLS, HIDDEN } },
        { "encoder.final_layernorm", WEIGHT_AND_BIAS, { HIDDEN } }) },
    { "vision_tower.encoder.blocks", .count = DEPTH, .parts = PARTS(
        { "norm0",   WEIGHT_AND_BIAS, { HIDDEN } },
        { "wqkv",    WEIGHT_AND_BIAS, { QKV, HIDDEN } },
        { "wo",      WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "norm1",   WEIGHT_AND_BIAS, { HIDDEN } },
        { "mlp.fc0", WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.fc1", WEIGHT_AND_BIAS, { HIDDEN, MLP } }) },
    { "mm_projector", .parts = PARTS(
        { "pre_norm", WEIGHT_AND_BIAS, { HIDDEN } },
        { "proj.0",   WEIGHT_AND_BIAS, { MERGED, MERGED } },
        { "proj.2",   WEIGHT_AND_BIAS, { TEXT, MERGED } }) },
} };
// clang-format on

/* ---- Llama 4. The adapter reads four patches, which is as wide as the MLP. ---- */

static void read_llama4(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    (void)whole;
    read_encoder(of, vision, (struct encoder){ 34, 768, 5632, 14 });
    of[POSITIONS] = read_patch_count(of, vision, 448) + 1;
    of[PROJECTOR_IN] = read_width(vision, LIST("projector_input_dim"), 4096);
    of[PROJECTOR_MID] = read_width(vision, LIST("projector_output_dim"), 4096);
    of[PROJECTOR_OUT] = read_width(vision, LIST("vision_output_dim"), 7680);
}

// clang-format off
const struct tower llama4_tower = { read_llama4, {
    { "vision_model", .parts = PARTS(
        { "patch_embedding.linear",   WEIGHT,          { HIDDEN, PIXELS } },
        { "class_embedding",          PARAMETER,       { HIDDEN } },
        { "positional_embedding_vlm", PARAMETER,       { POSITIONS, HIDDEN } },
        { "layernorm_pre",            WEIGHT_AND_BIAS, { HIDDEN } },
        { "layernorm_post",           WEIGHT_AND_BIAS, { HIDDEN } },
        { "vision_adapter.mlp.fc1",   WEIGHT,          { PROJECTOR_IN, MLP } },
        { "vision_adapter.mlp.fc2",   WEIGHT,          { PROJECTOR_MID, PROJECTOR_MID } }) },
    { "vision_model.model.layers", .count = DEPTH, .parts = PARTS(
        { "input_layernorm",          WEIGHT_AND_BIAS, { HIDDEN } },
        { "self_attn.q_proj",         WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "self_attn.k_proj",         WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "self_attn.v_proj",         WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "self_attn.o_proj",         WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "post_attention_layernorm", WEIGHT_AND_BIAS, { HIDDEN } },
        { "mlp.fc1",                  WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.fc2",                  WEIGHT_AND_BIAS, { HIDDEN, MLP } }) },
    { "multi_modal_projector", .parts = PARTS({ "linear_1", WEIGHT, { TEXT, PROJECTOR_OUT } }) },
} };
// clang-format on

/* ---- Step 3.7. Each of two convolutions halves the sides and doubles the width. ---- */

static void read_step(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    double ratio = read_real(vision, vision->config, "mlp_ratio", 8960.0 / 1536, 0);

    read_encoder(of, vision, (struct encoder){ 47, 1536, 8960, 14 });
    of[MLP] = (uint64_t)fmin((double)of[HIDDEN] * ratio, MAX_TOWER_WIDTH);
    of[POSITIONS] = read_patch_count(of, vision, 728);
    of[PROJECTOR_MID] = 2 * of[HIDDEN];
    of[PROJECTOR_OUT] = 4 * of[HIDDEN];
    of[OPTIONAL] = read_flag(whole, whole->config, "projector_bias", false) ? of[TEXT] : 0;
}

// clang-format off
const struct tower step_tower = { read_step, {
    { "vision_model", .parts = PARTS(
        { "conv1",                WEIGHT,          { HIDDEN, CHANNELS, PATCH, PATCH } },
        { "positional_embedding", PARAMETER,       { POSITIONS, HIDDEN } },
        { "ln_pre",               WEIGHT_AND_BIAS, { HIDDEN } },
        { "vit_downsampler1",     WEIGHT_AND_BIAS, { PROJECTOR_MID, HIDDEN, THREE, THREE } },
        { "vit_downsampler2",     WEIGHT_AND_BIAS, { PROJECTOR_OUT, PROJECTOR_MID, THREE,
                                                     THREE } }) },
    { "vision_model.transformer.resblocks", .count = DEPTH, .parts = PARTS(
        { "ln_1",                WEIGHT_AND_BIAS, { HIDDEN } },
        { "attn.in_proj_weight", PARAMETER,       { QKV, HIDDEN } },
        { "attn.in_proj_bias",   PARAMETER,       { QKV } },
        { "attn.out_proj",       WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "ls_1.gamma",          PARAMETER,       { HIDDEN } },
        { "ln_2",                WEIGHT_AND_BIAS, { HIDDEN } },
        { "mlp.c_fc",            WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.c_proj",          WEIGHT_AND_BIAS, { HIDDEN, MLP } },
        { "ls_2.gamma",          PARAMETER,       { HIDDEN } }) },
    { "vit_large_projector", .parts = PARTS(
        { "weight", PARAMETER, { TEXT, PROJECTOR_OUT } },
        { "bias",   PARAMETER, { OPTIONAL } }) },
} };
// clang-format on

/* ---- GLM-5.3-Flash ---- */

static void read_glm(uint64_t *of, const struct settings *vision, const struct settings *whole)
{
    read_encoder(of, vision, (struct encoder){ 24, 1024, 4096, 14 });
    read_merger(of, vision, 1536);
    of[HEAD] = of[HIDDEN] / read_width(vision, LIST("num_heads"), 16);
    of[PROJECTOR_MID] = read_width(vision, LIST("projection_intermediate_size"), 10240);
    if (!read_flag(vision, vision->config, "attention_bias", true))
        lacks_table(whole, "attention_bias");
}

// clang-format off
const struct tower glm_tower = { read_glm, {
    { "model.visual", .parts = PARTS(
        { "patch_embed.proj", WEIGHT_AND_BIAS, { HIDDEN, CHANNELS, FRAMES, PATCH, PATCH } },
        { "post_layernorm",   WEIGHT,          { HIDDEN } },
        { "downsample",       WEIGHT_AND_BIAS, { PROJECTOR_OUT, HIDDEN, MERGE, MERGE } }) },
    { "model.visual.blocks", .count = DEPTH, .parts = PARTS(
        { "norm1",         WEIGHT,          { HIDDEN } },
        { "attn.qkv",      WEIGHT_AND_BIAS, { QKV, HIDDEN } },
        { "attn.q_norm",   WEIGHT,          { HEAD } },
        { "attn.k_norm",   WEIGHT,          { HEAD } },
        { "attn.proj",     WEIGHT_AND_BIAS, { HIDDEN, HIDDEN } },
        { "norm2",         WEIGHT,          { HIDDEN } },
        { "mlp.gate_proj", WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.up_proj",   WEIGHT_AND_BIAS, { MLP, HIDDEN } },
        { "mlp.down_proj", WEIGHT_AND_BIAS, { HIDDEN, MLP } }) },
    { "model.visual.merger", .parts = PARTS(
        { "proj",                 WEIGHT,          { PROJECTOR_OUT, PROJECTOR_OUT } },
        { "post_projection_norm", WEIGHT_AND_BIAS, { PROJECTOR_OUT } },
        { "gate_proj",            WEIGHT,          { PROJECTOR_MID, PROJECTOR_OUT } },
        { "up_proj",              WEIGHT,          { PROJECTOR_MID, PROJECTOR_OUT } },
        { "down_proj",            WEIGHT,          { PROJECTOR_OUT, PROJECTOR_MID } }) },
} };
// clang-format on

/* ---- Listing them ---- */

static void add_part(struct shard_set *set, const char *parent, const struct tower_part *part,
                     const uint64_t *of)
{
    uint64_t dims[MAX_TOWER_RANK];
    int rank = 0;

    for (; rank < MAX_TOWER_RANK && part->dims[rank] != END; rank++)
        dims[rank] = of[part->dims[rank]];

    struct shape shape = shape_make(&set->arena, rank, dims);
    const char *suffix = part->holds == PARAMETER ? "" : ".weight";
    if (!shape_elements(shape))
        return;
    array_push(&set->tensors, (struct stored_tensor){
                                  arena_printf(&set->arena, "%s.%s%s", parent, part->name, suffix),
                                  .shape = shape });
    if (part->holds == WEIGHT_AND_BIAS)
        array_push(&set->tensors, (struct stored_tensor){
                                      arena_printf(&set->arena, "%s.%s.bias", parent, part->name),
                                      .shape = shape_make(&set->arena, 1, dims) });
}

void tower_sketch(const struct tower *tower, const struct settings *settings, uint64_t text_hidden,
                  struct shard_set *set)
{
    struct settings vision = { json_member(settings->config, "vision_config"), settings->folder,
                               .err = settings->err };
    uint64_t of[SIZE_COUNT] = { [ONE] = 1, [TWO] = 2, [THREE] = 3, [TEXT] = text_hidden };

    if (json_member(settings->config, "audio_config"))
        lacks_table(settings, "audio_config");
    if (!vision.config)
        bad_setting(settings, "vision_config", "the tower's settings");
    if (!has_error(settings->err))
        tower->read(of, &vision, settings);
    for (size_t i = 0; i < MAX_GROUPS && tower->groups[i].name && !has_error(settings->err); i++) {
        const struct tower_group *group = &tower->groups[i];
        for (size_t copy = 0; copy < of[group->count ? group->count : ONE]; copy++) {
            const char *parent =
                group->count ? arena_printf(&set->arena, "%s.%zu", group->name, copy) : group->name;
            for (const struct tower_part *part = group->parts; part->name; part++)
                add_part(set, parent, part, of);
        }
    }
}
