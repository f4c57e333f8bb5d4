"""Attention and experts without kernels or a cache, on the parameters that vLLM filled."""

from functools import partial
from unittest.mock import MagicMock

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn import functional
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import deepseek_v2

from arithmetic import round_per_token, spread, w4a8_product

# What a model's class tells vLLM of its routing.
ROUTING = [
    "top_k",
    "use_grouped_topk",
    "renormalize",
    "topk_group",
    "num_expert_group",
    "custom_routing_function",
    "scoring_func",
    "routed_scaling_factor",
    "e_score_correction_bias",
]


def attend(q, k, v, scale, window=None, sinks=None):
    """Each of q, k and v is [tokens, heads, width]. A sink has a score, and no value."""
    k, v = (part.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    ages = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhw,khw->hqk", q.float(), k) * scale
    scores = scores.masked_fill((ages < 0) | (ages >= (window or len(q))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
    return torch.einsum("hqk,khw->qhw", (scores - total).exp(), v).flatten(1).to(q.dtype)


def as_cached(layer, part, x):
    """What the cache gives back of keys or values: vllm-ascend's INT8, vLLM's FP8, or x itself."""
    x = x.flatten(1)
    if (scale := getattr(layer, f"{part}_cache_scale", None)) is not None:
        return (x / scale.float()).round().clamp(-128, 127) * scale.float()
    if layer.kv_cache_dtype.startswith("fp8"):
        scale = getattr(layer, f"{part}_scale")
        assert scale.is_filled
        return (x / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale.float()
    return x


def attention(layer, q, k, v):
    qkv = q, as_cached(layer, "k", k), as_cached(layer, "v", v)
    heads = (part.reshape(len(part), -1, layer.head_size) for part in qkv)
    return attend(*heads, layer.impl.scale, layer.sliding_window, layer.impl.sinks)


def latent_attention(layer, q, latent, k_rope, **_):
    expanded = layer.kv_b_proj(latent)[0].unflatten(1, (layer.num_heads, -1))
    k, v = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
    return attend(q, torch.cat([k, k_rope.expand(-1, layer.num_heads, -1)], -1), v, layer.scale)


class SparseAttention(torch.nn.Module):
    """The CPU platform has none. On a prompt within the indexer's reach, it is latent attention."""

    forward = latent_attention

    def __init__(self, prefix, **settings):
        super().__init__()
        vars(self).update(settings, layer_name=prefix, impl=MagicMock())


def new_latent_attention(**settings):
    return (SparseAttention if settings["use_sparse"] else MLAAttention)(**settings)


def delta_rule(layer, qkv, b, a):
    """Gated DeltaNet, from the convolution to the heads' outputs."""
    taps = layer.conv1d.weight.float()
    past = functional.pad(qkv.float().T, (taps.shape[-1] - 1, 0))
    qkv = functional.silu(functional.conv1d(past, taps, groups=len(taps))).T
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k = (
        functional.normalize(part.unflatten(1, (layer.num_k_heads, -1)), dim=-1).repeat_interleave(
            layer.num_v_heads // layer.num_k_heads, 1
        )
        for part in (q, k)
    )
    decays = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    state, outputs = q.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim), []
    for t, value in enumerate(v.unflatten(1, (layer.num_v_heads, -1))):
        state *= decays[t, :, None, None]
        change = (value - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].float().sigmoid()
        state += k[t, :, :, None] * change[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / layer.head_k_dim**0.5)
    return torch.stack(outputs)


def delta_net(layer, hidden_states):
    """vLLM's own code takes the projections apart, and calls this operator."""

    def core(qkv, b, a, out, _name):
        out.copy_(delta_rule(layer, qkv, b, a))

    torch.ops.vllm.cpu_gdn_attention_core = core
    return layer.forward_cpu(hidden_states)


def unpack(packed, width):
    bits = 32 * packed.shape[1] // width
    return unpack_from_int32(packed, bits, torch.Size([len(packed), width]))


def expert_product(experts, name, number, x):
    scales = getattr(experts, f"{name}_scale", None)
    if (bias := getattr(experts, name.replace("weight", "scale_bias"), None)) is not None:
        return w4a8_product(x, getattr(experts, name)[number], scales[number], bias[number])
    if hasattr(experts, f"{name}_packed"):
        weight = unpack(getattr(experts, f"{name}_packed")[number], x.shape[1])
    else:
        weight = getattr(experts, name)[number]
        x = x if scales is None else round_per_token(x, weight.dtype)
    y = x.float() @ (weight.float() * (1 if scales is None else spread(scales[number], weight))).T
    biases = getattr(experts, name.replace("weight", "bias"), None)
    return y if biases is None else y + biases[number]


def gated(experts, both):
    if experts.activation.value == "swigluoai":  # Interleaved and clamped.
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    gate, up = both.chunk(2, -1)
    if experts.activation.value == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    assert experts.activation.value == "silu"
    return functional.silu(gate) * up


def mixture(runner, hidden_states, router_logits, shared_input, *_):
    """The shared expert's output, if there is one, and that of the routed experts."""
    experts, x = runner.routed_experts, hidden_states
    logits = router_logits if runner.gate is None else x.float() @ runner.gate.weight.float().T
    routing = {key: getattr(experts, key) for key in ROUTING}
    weights, chosen = select_experts(x, logits.float(), **routing)
    shares = weights.new_zeros(logits.shape).scatter(1, chosen.long(), weights)
    y = 0
    for number, share in enumerate(shares.T):
        inner = gated(experts, expert_product(experts, "w13_weight", number, x))
        y += share[:, None] * expert_product(experts, "w2_weight", number, inner)
    if runner.shared_experts is None:
        return y.to(x.dtype)
    return runner.shared_experts._layer(shared_input), y.to(x.dtype)


def prepare():
    """Before a model is built."""
    mla.MLAAttention = new_latent_attention
    deepseek_v2.SparseAttnIndexer = MagicMock()


def install(model):
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.forward = partial(attention, layer)
        elif isinstance(layer, MLAAttention):
            layer.forward = partial(latent_attention, layer)
        elif isinstance(layer, deepseek_v2.Indexer):
            layer.forward = MagicMock()
        elif isinstance(layer, QwenGatedDeltaNetAttention):
            layer.forward = partial(delta_net, layer)
        elif isinstance(layer, LinearBase | VocabParallelEmbedding):
            layer.cpu_linear = functional.linear  # Used by float layers.
        elif isinstance(layer, MoERunner):
            layer._forward_entry = partial(mixture, layer)
