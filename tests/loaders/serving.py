"""Loads a folder with vLLM's config parser, model classes and weight loader, and runs it.

No engine starts. An engine's module (engine_*.py) stands in for its quantized kernels.
"""

import gc
import os
import re
from pathlib import Path

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

import stand_ins

# Of a quantized KV cache. Checkpoints need not have them.
CACHE_SCALES = re.compile(r".*attn\.([qkv]|prob)_(scale|zero_point)")


def engine_config(folder, quantization, **arguments):
    CpuPlatform.check_and_update_config = lambda *_: None  # It wants triton-cpu.
    registry._run_in_subprocess = lambda inspect: inspect()  # Saves an import for each family.
    return EngineArgs(
        model=str(folder),
        quantization=quantization,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        compilation_config={"custom_ops": ["none"]},
        **arguments,
    ).create_engine_config()


def start_one_rank():
    if not torch.distributed.is_initialized():
        store = Path(os.environ["VLLM_CACHE_ROOT"], "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
    distributed.destroy_model_parallel()  # Dense and MoE models need different groups.
    distributed.ensure_model_parallel_initialized(1, 1)


def checkpoint_parameters(model, engine):
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if not CACHE_SCALES.fullmatch(name) and not engine.is_unused(name)
    }


def load_strictly(config, engine):
    """vLLM does not notice a quantized parameter, or part of one, that no tensor fills."""
    loader = get_model_loader(config.load_config)
    model = loader.create_model(vllm_config=config, model_config=config.model_config, prefix="")
    parameters = checkpoint_parameters(model, engine)
    for parameter in parameters.values():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
    filled = model.load_weights(loader.get_all_weights(config.model_config, model))
    # In vLLM's Transformers backend, a shared expert's parameters have two names.
    aliases = model.named_parameters(remove_duplicate=False)
    filled = {parameter for name, parameter in aliases if name in filled}
    unfilled = [n for n, p in parameters.items() if p not in filled or p.float().isnan().any()]
    if unfilled:
        raise ValueError(f"unfilled parameters: {unfilled}")
    return model


def projections(model):
    kinds = LinearBase, RoutedExperts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


@torch.no_grad()
def serve(engine, folder, tokens, **arguments):
    """The scheme of each projection, and the logits; or a pooling model's final states."""
    gc.collect()
    config = engine_config(folder, engine.quantization_of(folder), **arguments)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        start_one_rank()
        model = load_strictly(config, engine)
        schemes = {name: engine.scheme_of(layer) for name, layer in projections(model).items()}
        engine.finish_loading(projections(model))
        stand_ins.install(model)
        with set_forward_context(None, config):
            states = model(torch.tensor(tokens), torch.arange(len(tokens)))
    if config.model_config.runner_type == "pooling":
        return schemes, states.float().numpy()
    return schemes, (states.float() @ model.lm_head.weight.float().T).numpy()
