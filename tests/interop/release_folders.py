"""Random models in the names and layouts of the published releases, and loading them back."""

import re
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoints import read_config, read_tensors, write_source
from families import ROUTER_BIAS, known_to_transformers
from releases import FULL, text_config_of

# Where save_pretrained() departs from a release's names: patterns, and what replaces them.
RENAMED = {
    "kimi_k25": [
        (r"^(language_model\.model)\.blocks", r"\1.layers"),
        (r"^model\.mm_projector", "mm_projector"),
        (r"^vision_tower\.encoder\.patch_embed", "vision_tower.patch_embed"),
    ],
    "gemma3": [(r"^vision_tower\.", "vision_tower.vision_model.")],
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"^embed_tokens", "embed"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"attn\.norm\.", "attn.kv_norm."),
    ],
}
# Beside the routers' biases.
STORED_AS_F32 = {
    "qwen3_5": r"A_log|linear_attn\.norm",
    "qwen3_5_moe": r"A_log|linear_attn\.norm",
    "glm5_next": r"A_log|dt_bias|hc_.*_(base|scale)",
    "step3p7": r"router_bias",
    "deepseek_v32": r"norm\.",
    "minimax_m2": r"\.gate\.weight",
    "ernie4_5_moe": r"\.gate\.weight",
    "deepseek_v4": r"hc_|attn_sink|\.ape|gate\.bias",
}
# The classes of norm that multiply by 1 + weight.
OFFSET_NORM = r"(Qwen3_5|Qwen3_5Moe|Qwen3Next|Gemma3)RMSNorm"


def auto_class(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def randomize(module, leaf, tensor):
    """Ones, zeros and transformers' small weights would hide a wrong norm, bias, gate or clamp."""
    kind = type(module).__name__
    if leaf == "tid2eid":
        tensor.copy_(torch.rand(len(tensor), module.num_experts).topk(module.top_k).indices)
    elif re.fullmatch(OFFSET_NORM, kind):
        tensor.normal_(0, 0.4).expm1_()
    elif ("Norm" in kind and leaf == "weight") or leaf.endswith(("scale", "scalar")):
        tensor.normal_(0, 0.4).exp_()
    elif leaf == ROUTER_BIAS:  # Enough to change choices, but not to make them all.
        tensor.normal_(0, 0.05)
    elif leaf == "A_log":  # Some heads forget in two tokens, and some in a hundred.
        tensor.uniform_(-5, 0)
    elif leaf == "sinks":
        tensor.normal_(1, 1.5)
    elif tensor.ndim == 1 or leaf.endswith("bias"):
        tensor.normal_(0, 0.5)
    elif kind == "GptOssExperts":  # Transposed, and large enough to reach the clamp at 7.
        tensor.normal_(0, (4 if leaf == "gate_up_proj" else 0.15) * tensor.shape[1] ** -0.5)
    else:
        inputs = tensor[0].numel() if "Conv" in kind else tensor.shape[-1]
        tensor.normal_(0, 1.3 * inputs**-0.5)


def add_outliers(layer):
    """Makes a few input channels of the projections 30 times the rest, and their weights as small.
    The layer computes what it did, apart from rounding."""
    has_own_norm = hasattr(layer, "pre_feedforward_layernorm")
    norms = "input_layernorm|" + ("pre_feedforward.*" if has_own_norm else "post_attention.*")
    kind = type(layer).__name__
    for name, tensor in layer.named_parameters():
        module = layer.get_submodule(name.rpartition(".")[0])
        if re.fullmatch(rf"({norms})\.weight", name):
            offset = 1 if re.fullmatch(OFFSET_NORM, type(module).__name__) else 0
            tensor[3::40] = (tensor[3::40] + offset) * 30 - offset
        elif kind.startswith("GptOss") and name.endswith("gate_up_proj"):
            tensor[:, 3::40] /= 30
        elif reads_a_norm(name, tensor):
            tensor[..., 3::40] /= 30
        if kind.startswith(("GptOss", "DeepseekV4")):  # Up is clamped.
            continue
        if name.endswith("up_proj.weight"):
            tensor[3::40] *= 30
        elif name.endswith("gate_up_proj"):
            tensor.chunk(2, dim=1)[1][:, 3::40] *= 30
        elif "down_proj" in name:
            tensor[..., 3::40] /= 30


def reads_a_norm(name, tensor):
    """Gemma 4's router, which reads the residual stream, stands directly in the layer."""
    others = r"^router|_hc\.|conv1d|bias|(\bo|\bo_a|out|down|_b)_proj\b|wq_b"
    return tensor.ndim > 1 and not re.search(others, name)


def new_model(config, seed, outliers):
    torch.manual_seed(seed)
    settings = AutoConfig.for_model(**deepcopy(known_to_transformers(config)))
    model = auto_class(config).from_config(settings, dtype=torch.float32).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        path, _, leaf = name.rpartition(".")
        randomize(model.get_submodule(path), leaf, tensor)
    for layer in model.get_decoder().layers if outliers else []:
        add_outliers(layer)
    return model


def published_tensors(config, seed, outliers):
    """In F32."""
    model, family = new_model(config, seed, outliers), config["model_type"]
    with TemporaryDirectory() as folder:
        is_fused = family in ("qwen3_5_moe", "qwen3_vl_moe")
        model.save_pretrained(folder, save_original_format=not is_fused)
        saved = {
            name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()
        }
    tensors = {}
    for name, tensor in saved.items():
        for pattern, replacement in RENAMED.get(family, []):
            name = re.sub(pattern, replacement, name)
        is_transposed = family == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_transposed else tensor
    return tensors


def as_stored(family, name, tensor):
    is_exact = ROUTER_BIAS in name or re.search(STORED_AS_F32.get(family, "^$"), name)
    return tensor if is_exact or not tensor.is_floating_point() else tensor.bfloat16()


def write_release(folder, variant, *, outliers=False, mtp=False):
    """`mtp` adds the release's MTP layer. It also serves families.py's R1, GLM and ERNIE."""
    config = deepcopy(variant.config())
    family = config["model_type"]
    tensors = published_tensors(config, 0, outliers)
    if mtp:
        tensors |= MTP_LAYERS[family](variant, tensors, outliers)
        key = "mtp_num_hidden_layers" if "qwen3_5" in family else "num_nextn_predict_layers"
        text_config_of(config).update({} if family == "qwen3_next" else {key: 1})
    stored = {name: as_stored(family, name, tensor) for name, tensor in tensors.items()}
    return write_source(folder, config, stored)


def lone_layer(variant, prefix, outliers, **settings):
    """The layer of a model that has only one, under this prefix."""
    config = variant.changed(num_hidden_layers=1, **settings).config()
    tensors = published_tensors(config, 1, outliers)
    parts = {name.partition("layers.0.")[2]: tensor for name, tensor in tensors.items()}
    return {f"{prefix}.{part}": tensor for part, tensor in parts.items() if part}


def norms_and_projection(variant, norms, projection, offset=0):
    """The projection joins the next token's embedding and the hidden state."""
    hidden = text_config_of(variant.config())["hidden_size"]
    tensors = {f"{name}.weight": (torch.randn(hidden) * 0.4).exp() - offset for name in norms}
    return tensors | {f"{projection}.weight": torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5}


def deepseek_mtp(variant, tensors, outliers):
    prefix = f"model.layers.{variant.config()['num_hidden_layers']}"
    lists = {"indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
    lists = lists if variant.model_type in ("glm_moe_dsa", "glm4_moe_lite") else {}
    layer = lone_layer(variant, prefix, outliers, first_k_dense_replace=0, **lists)
    norms = [f"{prefix}.{name}" for name in ("enorm", "hnorm", "shared_head.norm")]
    if variant.model_type != "glm_moe_dsa":  # The other releases repeat these two.
        embedding = tensors["model.embed_tokens.weight"]
        layer[f"{prefix}.embed_tokens.weight"] = embedding.clone()
        layer[f"{prefix}.shared_head.head.weight"] = tensors.get(
            "lm_head.weight", embedding
        ).clone()
    return layer | norms_and_projection(variant, norms, f"{prefix}.eh_proj")


def qwen_mtp(variant, _, outliers):
    """Its experts are separate, even where the model's are fused."""
    layer = lone_layer(variant, "mtp.layers.0", outliers, layer_types=[FULL])
    experts = "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" in layer:
        gates, ups = layer.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
        for part, stack in {
            "gate": gates,
            "up": ups,
            "down": layer.pop(f"{experts}.down_proj"),
        }.items():
            layer |= {f"{experts}.{n}.{part}_proj.weight": w.clone() for n, w in enumerate(stack)}
    norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    return layer | norms_and_projection(variant, norms, "mtp.fc", offset=1)


def ernie_mtp(variant, _, outliers):
    """A dense layer."""
    layer = lone_layer(variant, "model.mtp_block.0", outliers, moe_layer_start_index=1)
    norms = ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"]
    return layer | norms_and_projection(variant, norms, "model.mtp_linear_proj.0")


def deepseek_v4_mtp(variant, tensors, outliers):
    layer = lone_layer(variant, "mtp.0", outliers, compress_ratios=[0], num_hash_layers=0)
    layer |= norms_and_projection(variant, ["mtp.0.enorm", "mtp.0.hnorm", "mtp.0.norm"], "both")
    for name, half in zip("eh", layer.pop("both.weight").chunk(2, dim=1), strict=True):
        layer[f"mtp.0.{name}_proj.weight"] = half.contiguous()
    heads = [name for name in tensors if name.startswith("hc_head")]
    return layer | {f"mtp.0.{name}": tensors[name].flip(0) for name in heads}


MTP_LAYERS = {
    **dict.fromkeys(
        ["deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"], deepseek_mtp
    ),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_next"], qwen_mtp),
    "ernie4_5_moe": ernie_mtp,
    "deepseek_v4": deepseek_v4_mtp,
}


def is_mtp(config, name):
    beyond = f"model.layers.{text_config_of(config)['num_hidden_layers']}."
    return name.startswith(("mtp.", "model.mtp_", beyond))


def decoded(tensors):
    """INT8 weights times their scales. What describes the rounding of inputs is dropped."""
    plain = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.int8 and name.endswith(".weight"):
            plain[name] = tensor.float() * tensors[f"{name}_scale"].float()
        elif not name.endswith((".weight_scale", ".input_scale", ".input_zero_point")):
            plain[name] = tensor
    return plain


def with_fused_experts(family, tensors):
    """requant writes experts one by one. transformers reads these families' only as published."""
    if family not in ("granitemoe", "qwen3_5_moe", "qwen3_vl_moe", "gpt_oss", "gemma4"):
        return tensors
    stacks = {name: each for name, each in tensors.items() if not re.search(r"experts\.\d", name)}
    for first in [name for name in tensors if ".experts.0.down_proj." in name]:
        experts, leaf = first.split(".0.down_proj.")
        # Each of gpt-oss's tensors is already a slice of the published stack.
        inputs = ["gate_up_proj"] if family == "gpt_oss" else ["gate_proj", "up_proj"]
        for name, parts in {"gate_up_proj": inputs, "down_proj": ["down_proj"]}.items():
            stack = torch.cat([stack_of(tensors, experts, f"{part}.{leaf}") for part in parts], 1)
            stack = stack.mT.contiguous() if family == "qwen3_vl_moe" else stack
            stacks[f"{experts}.{name}" + ("_bias" if leaf == "bias" else "")] = stack
    return stacks


def stack_of(tensors, experts, leaf):
    stack = []
    while (name := f"{experts}.{len(stack)}.{leaf}") in tensors:
        stack.append(tensors[name])
    return torch.stack(stack)


def load_tensors(config, tensors):
    """In F32, without the MTP layer. A tensor that is missing or unused is a failure."""
    config = known_to_transformers(deepcopy(config))
    for each in (config, text_config_of(config)):
        each.pop("quantization_config", None)
    tensors = {name: each for name, each in decoded(tensors).items() if not is_mtp(config, name)}
    with TemporaryDirectory() as folder:
        write_source(Path(folder), config, with_fused_experts(config["model_type"], tensors))
        model, report = auto_class(config).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    problems = {kind: list(keys) for kind, keys in report.items() if keys}
    assert not problems, problems
    return model


def load_release(folder):
    """A source, or an INT8 output in compressed-tensors. Its inputs will not be rounded."""
    return load_tensors(read_config(folder), read_tensors(folder))
