"""Attention and experts without kernels or a cache, on the parameters that vLLM filled."""

from functools import partial

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn import functional
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.transformers.fusers.moe import SharedExpertMLP

from arithmetic import round_per_token


def attend(q, k, v, scale):
    """Each of q, k and v is [tokens, heads, width]."""
    heads = (part.transpose(0, 1).float() for part in (q, k, v))
    out = functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1).to(q.dtype)


def attention(layer, *qkv):
    return attend(*(part.unflatten(1, (-1, layer.head_size)) for part in qkv), layer.impl.scale)


def latent_attention(layer, q, latent, k_rope, **_):
    expanded = layer.kv_b_proj(latent)[0].unflatten(1, (layer.num_heads, -1))
    k, v = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
    return attend(q, torch.cat([k, k_rope.expand(-1, layer.num_heads, -1)], -1), v, layer.scale)


def unpack(packed):
    return unpack_from_int32(packed, 8, torch.Size([len(packed), 4 * packed.shape[1]]))


def expert_product(experts, name, number, x):
    scales = getattr(experts, f"{name}_scale", None)
    if hasattr(experts, f"{name}_packed"):
        weight = unpack(getattr(experts, f"{name}_packed")[number])
    else:
        weight = getattr(experts, name)[number]
        x = x if scales is None else round_per_token(x, weight.dtype)
    return x.float() @ (weight.float() * (1 if scales is None else scales[number].float())).T


def expert_shares(gate, experts, x):
    """[tokens, experts], by the routing that the model's class asked vLLM for."""
    logits = x.float() @ gate.weight.float().T
    bias = getattr(gate, "e_score_correction_bias", None)
    scores = logits.softmax(-1) if experts.scoring_func == "softmax" else logits.sigmoid()
    chosen = (scores if bias is None else scores + bias).topk(experts.top_k).indices
    shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    return shares / shares.sum(-1, keepdim=True) if experts.renormalize else shares


def shared_expert_of(block):
    """Qwen2-MoE runs in the Transformers backend, which wraps it together with its gate."""
    wrappers = (layer for layer in block.modules() if isinstance(layer, SharedExpertMLP))
    return next(wrappers, getattr(block, "shared_experts", None))


def mixture(block, states, **_):
    x = states.flatten(0, -2)
    experts = next(layer for layer in block.modules() if isinstance(layer, RoutedExperts))
    shared = shared_expert_of(block)
    y = shared(x).float() if shared else 0
    for number, share in enumerate(expert_shares(block.gate, experts, x).T):
        gate, up = expert_product(experts, "w13_weight", number, x).chunk(2, -1)
        y += share[:, None] * expert_product(
            experts, "w2_weight", number, functional.silu(gate) * up
        )
    return y.to(x.dtype).view_as(states)


def install(model):
    for name, layer in model.named_modules():
        if isinstance(layer, Attention):
            layer.forward = partial(attention, layer)
        elif isinstance(layer, MLAAttention):
            layer.forward = partial(latent_attention, layer)
        elif isinstance(layer, LinearBase):
            layer.cpu_linear = functional.linear  # Used by float layers.
        elif name.endswith((".mlp", ".block_sparse_moe")) and hasattr(layer, "experts"):
            layer.forward = partial(mixture, layer)
