"""Small random models of each family that requant can run, and what PyTorch measures on them."""

import json
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.block_fp8 import to_block_fp8
from benchmarks.program import requant
from benchmarks.shapes import BLOCK, BLOCK_FP8
from checkpoints import read_config, read_tensors, write_source
from formulas import dequantize
from loading import logits_of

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
WINDOW = {"use_sliding_window": True, "sliding_window": 20}


@dataclass(frozen=True)
class Variant:
    model_type: str
    settings: dict = field(default_factory=dict)  # As transformers 4 spells them.

    def config(self):
        return {"model_type": self.model_type, **COMMON, **self.settings}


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
    "llama-no-gqa": Variant("llama", {"num_key_value_heads": 6, "head_dim": 10}),
    "mistral-no-window": Variant("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-wide-window": Variant("mistral", {"sliding_window": 130}),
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
    if name.endswith("_proj.weight") and "o_proj" not in name:
        tensor[:, 3::40] /= 30


def write_model(folder, variant, *, outliers=False, spelling=4):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(json.dumps(variant.config())))  # It edits its input.
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        randomize(name, parameter.data)
        if outliers:
            add_outliers(name, parameter.data)
    model.save_pretrained(folder)
    assert "rope_parameters" in read_config(folder)
    if spelling == 4:
        (folder / "config.json").write_text(json.dumps(variant.config()))
    return folder


def write_fp8_twins(source, folder):
    """The source in block FP8, and the same values as plain F32."""
    stored, decoded = read_tensors(source), read_tensors(source)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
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
