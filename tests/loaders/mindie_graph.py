"""Reads what MindIE hands to its C++ graphs back into a float checkpoint.

A graph gets one flat list. A linear takes six slots in it; an unused slot holds one number.
"""

from collections import defaultdict
from typing import NamedTuple

import torch

from arithmetic import deq_scale_values, spread, unpack_row_pairs
from folders import parts_of

# For each layer, a flag for each linear: 1 if it is stored [N, K], 0 if [K, N], -1 if it is absent.
TRANSPOSES = [f"{part}inearTransposeType" for part in ("l", "attnL", "mlpL", "moeL")]
MLP_LEAVES = ("gate_proj", "up_proj", "down_proj")
W8A16_PACKS = (6, 16)  # PackType.ALL_W8A16 and MIX_W8A16


class Linear(NamedTuple):
    """One rank's x @ weight.T + bias, but for the rounding of x."""

    weight: torch.Tensor
    bias: torch.Tensor
    scheme: str

    def split(self, sizes):
        parts = zip(self.weight.split(sizes), self.bias.split(sizes), strict=True)
        return [Linear(weight, bias, self.scheme) for weight, bias in parts]


def is_used(slot):
    return slot.numel() > 1


def decode_w4a8(weight, scale_bias, scale):
    """Of experts, [E, K, N / 2]. What scale_bias does not make up for is left as a bias."""
    values = unpack_row_pairs(weight.mT) * deq_scale_values(scale).mT
    return Linear(values, scale_bias - 8 * values.sum(-1), "w4a8")


def decode_w4a16(weight, bias, offset, scale):
    """[K, N / 2], with scales and offsets [groups, N]."""
    codes = unpack_row_pairs(weight.mT)
    values = (codes + spread(offset.mT, codes)) * spread(scale.mT, codes)
    return Linear(values, bias.float() if is_used(bias) else torch.zeros(len(codes)), "w4a16")


def decode(slots, is_transposed, pack):
    weight, bias, deq_scale, offset, scale, _ = slots
    if scale.dtype == torch.int64:
        return decode_w4a8(weight, bias, scale)
    if not is_transposed and scale.ndim == 2 and scale.shape[1] == 2 * weight.shape[-1]:
        return decode_w4a16(weight, bias, offset, scale)
    codes = (weight if is_transposed else weight.mT).float()
    bias = bias.float() if is_used(bias) else torch.zeros(codes.shape[:-1])
    if weight.is_floating_point():
        return Linear(codes, bias, "float")
    if is_used(deq_scale):  # y = ((x / scale + offset) @ codes.T + bias) * deq_scale
        deq_scale = deq_scale_values(deq_scale).float()
        bias = (bias + offset.float() * codes.sum(-1)) * deq_scale
        return Linear(codes * deq_scale[:, None] / scale.float(), bias, "w8a8-static")
    offset, scale = (column.float().reshape(*codes.shape[:-1], 1) for column in (offset, scale))
    return Linear((codes + offset) * scale, bias, "w8a16" if pack in W8A16_PACKS else "w8a8")


def sort_slots(slots):
    """The weights of the norms, and the six slots of each linear, both in their order."""
    norms, linears, slots = [], [], iter(slots)
    for slot in filter(is_used, slots):
        if slot.ndim > 1:
            linears.append([slot, *(next(slots) for _ in range(5))])
        elif slot.any():  # Else it is a norm's bias.
            norms.append(slot)
    return norms, linears


def interleave(linear, head_width, rope_width):
    """MindIE moves the even rotary rows of each head before the odd ones."""
    rows = torch.arange(len(linear.weight)).view(-1, head_width)
    rotary = rows[:, -rope_width:].unflatten(1, (2, -1)).mT.flatten(1)
    order = torch.cat([rows[:, :-rope_width], rotary], 1).flatten()
    return Linear(linear.weight[order], linear.bias[order], linear.scheme)


class LayerReader:
    """Takes one layer's linears off a graph's list, and gives them the checkpoint's names."""

    def __init__(self, config, linears, settings, number):
        self.config, self.linears = config, linears
        flags = [flag for key in TRANSPOSES if key in settings for flag in settings[key][number]]
        self.flags = [flag for flag in flags if flag != -1]
        self.packs = settings["packQuantType"][number] if "packQuantType" in settings else [0, 0]

    def take(self, is_mlp=False):
        return decode(self.linears.pop(0), self.flags.pop(0), self.packs[is_mlp])

    def attention(self):
        qkv = self.take()
        heads = [self.config[f"num_{kind}_heads"] for kind in ("attention", *["key_value"] * 2)]
        q, k, v = qkv.split([len(qkv.weight) * count // sum(heads) for count in heads])
        return {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": self.take()}

    def latent_attention(self):
        rope = self.config["qk_rope_head_dim"]
        q_width, kv_width = (
            self.config[key] + rope for key in ("qk_nope_head_dim", "kv_lora_rank")
        )
        if q_rank := self.config["q_lora_rank"]:
            kv_a, q_a = self.take().split([kv_width, q_rank])
            linears = {"q_a_proj": q_a, "q_b_proj": interleave(self.take(), q_width, rope)}
            self.flags.pop(0)  # Of the slots that kv_a_proj_with_mqa has left.
        else:
            linears = {"q_proj": interleave(self.take(), q_width, rope)}
            kv_a = self.take()
        k_b, v_b = self.take(), self.take()
        kv_b = torch.cat([k_b.weight, v_b.weight.mT], 1).flatten(0, 1)
        return linears | {
            "kv_a_proj_with_mqa": interleave(kv_a, kv_width, rope),
            "kv_b_proj": Linear(kv_b, torch.zeros(len(kv_b)), k_b.scheme),
            "o_proj": self.take(),
        }

    def mlp(self, prefix):
        return name_mlp(prefix, self.take(is_mlp=True), self.take(is_mlp=True))

    def experts(self, prefix, leaves=MLP_LEAVES):
        router, gate_up, down = (self.take(is_mlp=True) for _ in range(3))
        linears = {f"{prefix}.gate": router}
        for number in range(len(down.weight)):
            own = (Linear(x.weight[number], x.bias[number], x.scheme) for x in (gate_up, down))
            linears |= name_mlp(f"{prefix}.experts.{number}", *own, leaves)
        return linears

    def read(self, names):
        """`names` are those of the source's layer, and say only which parts to expect."""
        attention = self.latent_attention() if "kv_lora_rank" in self.config else self.attention()
        linears = {f"self_attn.{name}": linear for name, linear in attention.items()}
        for prefix in ("mlp", "mlp.shared_experts"):
            if f"{prefix}.up_proj.weight" in names:
                linears |= self.mlp(prefix)
        if "mlp.gate.weight" in names:
            linears |= self.experts("mlp")
        if "block_sparse_moe.gate.weight" in names:
            linears |= self.experts("block_sparse_moe", ("w1", "w3", "w2"))
        return linears


def name_mlp(prefix, gate_up, down, leaves=MLP_LEAVES):
    linears = *gate_up.split(len(gate_up.weight) // 2), down
    return {f"{prefix}.{leaf}": linear for leaf, linear in zip(leaves, linears, strict=True)}


def norm_names(config, names):
    """In the order of a layer's slots."""
    inner = [
        f"self_attn.{name}" for name in ("q_a_layernorm", "kv_a_layernorm", "q_norm", "k_norm")
    ]
    if config["model_type"] in ("qwen3", "glm4_moe"):
        order = ["input_layernorm", "post_attention_layernorm", *inner]
    else:
        order = ["input_layernorm", *inner, "post_attention_layernorm"]
    return [name for name in order if f"{name}.weight" in names]


def take_gated_experts(slots, depth):
    """Qwen2-MoE's shared expert and its gate are the last three slots of each layer. They are bare
    weights with no scales, so only float ones can be right. Returns them, and the other slots."""
    modules, others, size = {}, [], len(slots) // depth
    for number in range(depth):
        own = slots[number * size : (number + 1) * size]
        gate_up, down, gate = (Linear(x.float(), torch.zeros(len(x)), "float") for x in own[-3:])
        prefix = f"model.layers.{number}.mlp.shared_expert"
        modules |= name_mlp(prefix, gate_up, down) | {f"{prefix}_gate": gate}
        others += own[:-3]
    return modules, others


def read_layers(config, source, settings, slots, first):
    modules = {}
    if config["model_type"] == "qwen2_moe":
        modules, slots = take_gated_experts(slots, settings["numHiddenLayers"])
    norms, linears = sort_slots(slots)
    for number in range(settings["numHiddenLayers"]):
        prefix = f"model.layers.{first + number}"
        names = parts_of(source, prefix)
        layer = LayerReader(config, linears, settings, number).read(names)
        layer |= {name: norms.pop(0) for name in norm_names(config, names)}
        modules |= {f"{prefix}.{name}": module for name, module in layer.items()}
    assert (norms, linears) == ([], [])
    return modules


def read_rank(config, source, graphs):
    """By module: a Linear, or the weight of any other."""
    settings, (embedding, *layers, norm, head) = graphs[0]
    modules = read_layers(config, source, settings, layers, 0) | {
        "model.embed_tokens": embedding[: config["vocab_size"]],
        "model.norm": norm,
        "lm_head": head if settings["lmHeadTransposeType"] else head.T,
    }
    for settings, (_, enorm, hnorm, eh_proj, *layers, norm, _) in graphs[1:]:
        number = config["num_hidden_layers"]
        own = {"enorm": enorm, "hnorm": hnorm, "eh_proj": eh_proj, "shared_head.norm": norm}
        modules |= {f"model.layers.{number}.{name}": weight for name, weight in own.items()}
        modules |= read_layers(config, source, settings, layers, number)
    return modules


def join(weights, biases, shape):
    """A module's weight and bias from those of the ranks, which cut it by rows or by columns."""
    if weights[0].shape == shape:
        return sum(weights) / len(weights), sum(biases) / len(biases)
    if len(weights[0]) == shape[0]:
        return torch.cat(weights, 1), sum(biases)
    return torch.cat(weights), torch.cat(biases)


def read_back(config, source, ranks):
    """The weight and the bias of each module, and the scheme of each linear."""
    shards = defaultdict(list)
    for rank in ranks:
        for name, module in read_rank(config, source, rank["graphs"]).items():
            is_linear = isinstance(module, Linear)
            shards[name].append(
                module if is_linear else Linear(module.float(), torch.zeros(len(module)), None)
            )
    modules, schemes = {}, {}
    for name, parts in shards.items():
        weights, biases, (scheme, *_) = zip(*parts, strict=True)
        modules[name] = join(weights, biases, source[f"{name}.weight"].shape)
        schemes |= {name: scheme} if scheme else {}
    return modules, schemes
