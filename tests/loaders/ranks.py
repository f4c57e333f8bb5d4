"""Builds vLLM's model for the first of several devices, with no weights and no other process."""

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import MambaSpec

from serving import CACHE_SCALES, engine_config, start_one_rank


def pose_as_first_of(config, tensor, data):
    """Layers ask only the groups and the config for their sizes."""
    start_one_rank()
    config.parallel_config.tensor_parallel_size = tensor
    config.parallel_config.data_parallel_size = data
    distributed.get_tp_group().world_size = tensor
    distributed.get_dp_group().world_size = data
    if config.model_config.is_moe:
        distributed.get_ep_group().world_size = tensor * data


def cache_bytes(model, config):
    """For each token; and for each sequence, of the layers that have a state or a window."""
    per_token = per_sequence = 0
    for layer in model.modules():
        needs = isinstance(layer, AttentionLayerBase) and layer.get_kv_cache_config(config)
        if not needs:
            continue
        size = needs.spec.page_size_bytes
        window = getattr(layer, "sliding_window", 0) or getattr(layer, "attention_chunk_size", 0)
        if isinstance(needs.spec, MambaSpec):
            per_sequence += size
        elif window:
            per_sequence += size // needs.spec.block_size * window
        else:
            per_token += size // needs.spec.block_size
    return per_token, per_sequence


def first_rank(folder, tensor, data, expert_parallel):
    """The bytes of each parameter, and of the cache."""
    config = engine_config(folder, None, enable_expert_parallel=expert_parallel)
    config.cache_config.mamba_block_size = config.model_config.max_model_len
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        pose_as_first_of(config, tensor, data)
        with torch.device("meta"):
            model = initialize_model(config)
        sizes = {n: p.nbytes for n, p in model.named_parameters() if not CACHE_SCALES.fullmatch(n)}
        return sizes, cache_bytes(model, config)
