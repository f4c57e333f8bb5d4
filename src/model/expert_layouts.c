#include "src/model/expert_layouts.h"

#include "formats/config.h"

#define USUAL_STACKS ".experts.gate_up_proj", ".experts.gate_up_proj", ".experts.down_proj"

const char *const expert_part_names[STACK_PARTS] = { "gate_proj", "up_proj", "down_proj" };

const struct expert_layout usual_expert_layout = { .stacks = { USUAL_STACKS } };

static const struct expert_layout layouts[] = {
    { LIST("llama4*", "qwen3_vl_moe*"), { USUAL_STACKS }, .is_transposed = true },
    { LIST("gpt_oss"),
      { USUAL_STACKS },
      .is_transposed = true,
      .is_interleaved = true,
      .has_biases = true,
      .is_served_as_slabs = true },
    /* The usual stacks, but transformers does not make them of single experts. */
    { LIST("gemma4*"), .stacks = { USUAL_STACKS } },
    { LIST("granitemoe*"),
      .stacks = { ".input_linear.weight", ".input_linear.weight", ".output_linear.weight" } },
    { LIST("step3p[57]*"),
      .stacks = { ".gate_proj.weight", ".up_proj.weight", ".down_proj.weight" } },
};

const struct expert_layout *expert_layout_of(json_object *config)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (config_is_family(config, layouts[i].families))
            return &layouts[i];
    return &usual_expert_layout;
}

bool is_expert_slab(const struct expert_layout *layout, const char *module)
{
    return layout->is_served_as_slabs &&
           matches_any(module, LIST("*.experts.[0-9]*.gate_up_proj", "*.experts.[0-9]*.down_proj"));
}
