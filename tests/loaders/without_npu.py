"""Lets vllm-ascend's quantization package be imported and run on a CPU."""

import sys
from importlib import import_module

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from arithmetic import integer_product, per_token_codes, static_codes
from mock_importer import MockImporter

DEVICE_PARTS = [
    "ops",
    "attention",
    "distributed",
    "ascend_forward_context",
    "_310p.ops",
    "_310p.fused_moe",
]
MOCKED = ["torch_npu", *(f"vllm_ascend.{part}" for part in DEVICE_PARTS)]


def quantize(x, scale, _reciprocal, offset):
    return static_codes(x, scale, offset).to(torch.int8)


def dynamic_quant(x, dst_type):
    codes, scale = per_token_codes(x)
    return codes.round().to(dst_type), scale.squeeze(-1)


def quant_matmul(x, weight, scale, *, bias, output_dtype, pertoken_scale=None):
    if pertoken_scale is None:
        return integer_product(x, weight, 0 if bias is None else bias, scale).to(output_dtype)
    y = integer_product(x, weight, 0, scale) * pertoken_scale[:, None]
    return (y if bias is None else y + bias).to(output_dtype)


def weight_quant_matmul(x, weight, antiquant_scale, antiquant_offset, bias):
    y = x.float() @ ((weight.float() + antiquant_offset) * antiquant_scale)
    return (y if bias is None else y + bias).to(x.dtype)


REPLACEMENTS = {
    "torch_npu": {
        "npu_dynamic_quant": dynamic_quant,
        "npu_quant_matmul": quant_matmul,
        "npu_weight_quant_batchmatmul": weight_quant_matmul,
    },
    "vllm_ascend.ops.linear": {"AscendUnquantizedLinearMethod": UnquantizedLinearMethod},
    "vllm_ascend.ops.fused_moe.routed_experts": {
        "AscendUnquantizedFusedMoEMethod": UnquantizedFusedMoEMethod
    },
    "vllm_ascend._310p.ops.vocab_parallel_embedding": {
        "AscendUnquantizedEmbeddingMethod310": UnquantizedEmbeddingMethod
    },
    "vllm_ascend.attention.attention_v1": {
        "AscendC8AttentionBackendImpl": type("C8", (CPUAttentionBackendImpl,), {})
    },
    "vllm_ascend.distributed.parallel_state": {"get_mc2_group": lambda: None},
    "vllm_ascend.utils": {
        "maybe_trans_nz": lambda weight: weight,
        "mlp_tp_enable": lambda: False,
        "oproj_tp_enable": lambda: False,
    },
}


def install():
    sys.meta_path.insert(0, MockImporter(MOCKED))
    torch.ops.vllm.quantize = quantize
    for module, members in REPLACEMENTS.items():
        for name, member in members.items():
            setattr(import_module(module), name, member)
