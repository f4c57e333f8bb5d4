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
from vllm.v1.worker.gpu.spec_decode.eagle import utils as drafting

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


def load(vllm_config, model_config):
    """The model. A parameter that is not filled is marked, for check_filled()."""
    loader = get_model_loader(vllm_config.load_config)
    model = loader.create_model(vllm_config=vllm_config, model_config=model_config, prefix="")
    for name, parameter in model.named_parameters():
        if not CACHE_SCALES.fullmatch(name):
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
    filled = model.load_weights(loader.get_all_weights(model_config, model))
    # In vLLM's Transformers backend, a shared expert's parameters have two names.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in filled:
            parameter.is_filled = not parameter.float().isnan().any()
    return model


def check_filled(model, engine):
    """vLLM does not notice a quantized parameter, or part of one, that no tensor fills."""
    parameters = checkpoint_parameters(model, engine).items()
    if unfilled := [name for name, each in parameters if not getattr(each, "is_filled", False)]:
        raise ValueError(f"unfilled parameters: {unfilled}")
    return model


def load_strictly(config, engine):
    stand_ins.prepare()
    return check_filled(load(config, config.model_config), engine)


def load_draft(config, engine, model):
    """The MTP layer, with what vLLM lends it of the model."""
    drafting.get_model = load
    return check_filled(drafting.load_eagle_model(model, config), engine)


def projections(model):
    kinds = LinearBase, RoutedExperts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def make_ready(model, engine):
    """Returns the scheme of each projection."""
    schemes = {name: engine.scheme_of(layer) for name, layer in projections(model).items()}
    engine.finish_loading(projections(model))
    stand_ins.install(model)
    return schemes


@torch.no_grad()
def serve(engine, folder, tokens, **arguments):
    """The scheme of each projection, and the logits; or a pooling model's final states. With a
    speculative_config, they are the MTP layer's."""
    gc.collect()
    config = engine_config(folder, engine.quantization_of(folder), **arguments)
    tokens, positions = torch.tensor(tokens), torch.arange(len(tokens))
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        start_one_rank()
        model = load_strictly(config, engine)
        draft = load_draft(config, engine, model) if config.speculative_config else None
        schemes = make_ready(model, engine)
        with set_forward_context(None, config):
            states = model(tokens, positions, None)
            if config.model_config.runner_type == "pooling":
                return schemes, states.float().numpy()
            if draft is None:
                return schemes, model.compute_logits(states).float().numpy()
            schemes = make_ready(draft, engine)
            states = draft(tokens[1:], positions[:-1], states[:-1])
            states = states[0] if isinstance(states, tuple) else states
            return schemes, draft.compute_logits(states).float().numpy()
