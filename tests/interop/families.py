"""Small random models of each family that requant can run, and what PyTorch measures on them."""

import json
import shutil
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.block_fp8 import to_block_fp8
from benchmarks.models import logits_of
from benchmarks.program import requant
from benchmarks.shapes import BLOCK, BLOCK_FP8
from checkpoints import read_config, read_tensors, write_source
from formulas import dequantize

VOCABULARY = 200
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.01,  # Large enough to matter.
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
TIED = {"tie_word_embeddings": True}
SHORT_CONTEXT = {"factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 6.0, **SHORT_CONTEXT}
YARN = {"type": "yarn", **SHORT_CONTEXT}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 8 for i in range(8)],
    "long_factor": [1.5**i for i in range(8)],
}
# test_forward has samples of this length, and shorter and longer ones.
ORIGINAL = {"original_max_position_embeddings": 129}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}


@dataclass(frozen=True)
class Variant:
    model_type: str
    settings: dict = field(default_factory=dict)  # As transformers 4 spells them.

    def config(self):
        return {"model_type": self.model_type, **COMMON, **self.settings}

    def changed(self, **settings):
        return replace(self, settings=self.settings | settings)


# One of each family, with every bias that it can have.
FAMILIES = {
    "llama": Variant("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": Variant("mistral", {"head_dim": 24, "sliding_window": 33}),
    "qwen2": Variant("qwen2", {"rope_theta": 1e6, "sliding_window": 20, "max_window_layers": 0}),
    "qwen3": Variant("qwen3", {"head_dim": 32, "attention_bias": True, **TIED}),
}
VARIANTS = FAMILIES | {
    "llama3-rope": Variant("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3, **TIED}),
    "llama-linear-rope": Variant("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-longrope": Variant("llama", {"rope_scaling": LONGROPE | ORIGINAL}),
    "llama-longrope-outer-length": Variant(
        "llama", {"rope_scaling": LONGROPE | SHORT_CONTEXT, **ORIGINAL}
    ),
    "llama-longrope-amplitude": Variant(
        "llama", {"rope_scaling": LONGROPE | SHORT_CONTEXT | {"attention_factor": 0.8}}
    ),
    "llama-no-gqa": Variant("llama", {"num_key_value_heads": 6, "head_dim": 10}),
    "mistral-no-window": Variant("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-wide-window": Variant("mistral", {"sliding_window": 130}),
    "mistral-layer-types": Variant(
        "mistral",
        {"head_dim": 16, **WINDOW, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2-yarn": Variant("qwen2", {"rope_scaling": YARN, **TIED}),
    "qwen2-late-window": Variant("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3-default-head": Variant("qwen3"),
    "qwen3-layer-types": Variant(
        "qwen3", {"head_dim": 8, **WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    ),
    "qwen3-yarn-mscale": Variant(
        "qwen3",
        {
            "head_dim": 32,
            "rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 0.3, "beta_fast": 4},
        },
    ),
    "qwen3-yarn-unrounded": Variant(
        "qwen3",
        {"head_dim": 32, "rope_scaling": YARN | {"attention_factor": 0.8, "truncate": False}},
    ),
}


def deepseek_yarn(factor, beta_fast, mscale):
    ramp = {"original_max_position_embeddings": 4096, "beta_fast": beta_fast, "beta_slow": 1}
    return {"type": "yarn", "factor": factor, **ramp, "mscale": mscale, "mscale_all_dim": mscale}


# Mixtures of experts: the published configs, with smaller sizes and fewer experts.
SPARSE = {"num_hidden_layers": 3, "moe_intermediate_size": 48}
ROUTED = SPARSE | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
LATENT = ROUTED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 56,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "rope_theta": 10000,
    "max_position_embeddings": 163840,
}
GROUPS = {"n_group": 4, "topk_group": 2}
V2 = Variant("deepseek_v2", LATENT).changed(
    n_shared_experts=2, norm_topk_prob=False, rope_scaling=deepseek_yarn(40, 32, 0.707)
)
V3 = Variant("deepseek_v3", LATENT).changed(scoring_func="sigmoid", topk_method="noaux_tc")
MIXTURES = {
    "deepseek-v2-lite": V2.changed(q_lora_rank=None, topk_method="greedy"),
    "deepseek-v2": V2.changed(
        **GROUPS, topk_method="group_limited_greedy", routed_scaling_factor=16.0
    ),
    "deepseek-r1": V3.changed(
        **GROUPS, routed_scaling_factor=2.5, rope_scaling=deepseek_yarn(40, 32, 1.0)
    ),
    "kimi-k2": Variant("kimi_k2", V3.settings).changed(
        routed_scaling_factor=2.827,
        rope_theta=50000,
        rope_scaling=deepseek_yarn(32, 1, 1.0),
        max_position_embeddings=131072,
    ),
    "ernie": Variant("ernie4_5_moe", SPARSE | TIED).changed(
        moe_num_experts=12,
        moe_k=3,
        moe_num_shared_experts=2,
        moe_layer_start_index=1,
        moe_layer_end_index=2,
        moe_layer_interval=1,
        moe_norm_min=1e-12,
        rope_theta=500000,
        use_bias=False,
    ),
    "qwen3-moe": Variant("qwen3_moe", SPARSE).changed(
        num_experts=12, num_experts_per_tok=3, norm_topk_prob=True, head_dim=32, rope_theta=1e6
    ),
    "glm-air": Variant("glm4_moe", ROUTED).changed(
        attention_bias=True, head_dim=32, partial_rotary_factor=0.5, rope_theta=1e6
    ),
    "mixtral": Variant("mixtral", {"num_hidden_layers": 3, "intermediate_size": 48}).changed(
        num_local_experts=12, num_experts_per_tok=3, rope_theta=1e6, sliding_window=None
    ),
    "qwen2-moe": Variant("qwen2_moe", SPARSE).changed(
        num_experts=12,
        num_experts_per_tok=3,
        norm_topk_prob=False,
        shared_expert_intermediate_size=80,
        rope_theta=1e6,
        use_sliding_window=False,
        sliding_window=20,
    ),
}
MIXTURE_VARIANTS = MIXTURES | {
    "glm": MIXTURES["glm-air"].changed(use_qk_norm=True, routed_scaling_factor=2.5),
    "ernie-interval": MIXTURES["ernie"].changed(
        num_hidden_layers=4, moe_layer_interval=2, moe_num_shared_experts=0, moe_norm_min=0.5
    ),
    "qwen3-moe-unnormed": MIXTURES["qwen3-moe"].changed(norm_topk_prob=False, mlp_only_layers=[1]),
    "qwen3-moe-step": MIXTURES["qwen3-moe"].changed(decoder_sparse_step=2, **WINDOW),
    "deepseek-half-rope": MIXTURES["deepseek-r1"].changed(rope_interleave=False),
    "mixtral-window": MIXTURES["mixtral"].changed(sliding_window=33, head_dim=24),
    # With no rope_theta, Mixtral's is 1e6, and with no sliding_window it has none.
    "mixtral-defaults": Variant("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen2-moe-normed": MIXTURES["qwen2-moe"].changed(norm_topk_prob=True, mlp_only_layers=[1]),
    # In this family, the even layers below max_window_layers slide.
    "qwen2-moe-window": MIXTURES["qwen2-moe"].changed(
        **WINDOW, max_window_layers=2, decoder_sparse_step=2
    ),
}
ROUTER_BIAS = "e_score_correction_bias"


def without_ties(variant):
    """Every token takes all experts, as the router weighs them: one that changed experts on a near
    tie would hide the errors that are measured here."""
    experts = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    settings = dict.fromkeys([*experts, "num_experts_per_tok", "moe_k", "top_k_experts"], 3)
    settings |= {"n_group": 1, "topk_group": 1}
    return variant.changed(**{key: settings[key] for key in settings.keys() & variant.settings})


def known_to_transformers(config):
    """Kimi-K2 is DeepSeek-V3 under another name."""
    return config | ({"model_type": "deepseek_v3"} if config["model_type"] == "kimi_k2" else {})


def loadable(folder):
    """A copy under a model_type that transformers has."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"), dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(known_to_transformers(read_config(folder))))
    return copy


def randomize(name, tensor):
    """Ones, zeros and transformers' small weights would hide a wrong norm, bias or attention."""
    if name.endswith("norm.weight"):
        tensor.normal_(0, 0.4).exp_()
    elif tensor.ndim == 1:
        tensor.normal_(0, 0.5)
    else:
        tensor.normal_(0, 1.3 * tensor.shape[-1] ** -0.5)


def add_outliers(name, tensor):
    """Makes a few input channels of each projection 30 times the rest, and its weights as small."""
    if name.endswith(("layernorm.weight", "up_proj.weight", "up_proj.bias")):
        tensor[3::40] *= 30
    if name.endswith("gate_up_proj"):
        tensor.chunk(2, dim=1)[1][:, 3::40] *= 30
    readers = ("_proj.weight", "_mqa.weight", "gate.weight", "_proj")
    if name.endswith(readers) and "o_proj" not in name:
        tensor[..., 3::40] /= 30


def new_model(variant):
    """With transformers' own initial weights."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**deepcopy(known_to_transformers(variant.config())))
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(folder, variant, *, outliers=False, spelling=4, fused=False):
    model = new_model(variant)
    for name, parameter in model.named_parameters():
        randomize(name, parameter.data)
        if outliers:
            add_outliers(name, parameter.data)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith(ROUTER_BIAS):  # Enough to change choices, but not to make them all.
            tensor.data = torch.randn(tensor.shape) * 0.05
        if name.endswith(".gate.weight") and variant.model_type == "ernie4_5_moe":
            tensor.data = tensor.data.float() * 1.001
    model.save_pretrained(folder, save_original_format=not fused)
    assert "rope_parameters" in read_config(folder)
    if spelling == 4:
        (folder / "config.json").write_text(json.dumps(variant.config()))
    return folder


def write_fp8_twins(source, folder):
    """The source in block FP8, and the same values as plain F32."""
    stored, decoded = read_tensors(source), read_tensors(source)
    for name in [name for name in stored if name.endswith(("_proj.weight", "_mqa.weight"))]:
        stored |= to_block_fp8(name, stored[name])
        decoded[name] = dequantize(stored[name], stored[f"{name}_scale_inv"], (BLOCK, BLOCK))
    config = read_config(source)
    return (
        write_source(folder / "fp8", config | {"quantization_config": BLOCK_FP8}, stored),
        write_source(folder / "decoded", config, decoded),
    )


class Text:
    """Random samples of these lengths, in a file that needs no tokenizer."""

    def __init__(self, path, lengths):
        generator = torch.Generator().manual_seed(sum(lengths))
        self.samples = [torch.randint(VOCABULARY, (1, n), generator=generator) for n in lengths]
        records = [json.dumps({"input_ids": sample[0].tolist()}) for sample in self.samples]
        path.write_text("\n".join(records))
        self.flags = [path, "--samples", str(len(lengths)), "--seq-len", str(max(lengths))]

    def evaluate(self, *folders):
        return requant("eval", *folders, "--text", *self.flags)["models"]


def log_probabilities(model, samples):
    return [logits_of(model, sample)[0].double().log_softmax(-1) for sample in samples]


def perplexity(model, samples):
    pairs = zip(log_probabilities(model, samples), samples, strict=True)
    picked = [rows[:-1].gather(1, sample[0, 1:, None]) for rows, sample in pairs]
    return torch.cat(picked).mean().neg().exp().item()


def divergence(reference, model, samples):
    """Mean KL from the reference, and the share of tokens with the same favourite."""
    p, q = (torch.cat(log_probabilities(each, samples)) for each in (reference, model))
    kl = (p.exp() * (p - q)).sum(-1).mean()
    return kl.item(), p.argmax(-1).eq(q.argmax(-1)).double().mean().item()
