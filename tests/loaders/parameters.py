"""The parameters that a server fills from a folder, for models that the stand-ins cannot run."""

import traceback
from importlib import import_module

import torch

from server import LoadError


def parameters_in(server, folder):
    """Their values by name, with INT8 ones times their scales; and the names of those."""
    values, quantized = server.submit(load, server.engine, folder).result()
    return {name: torch.from_numpy(array) for name, array in values.items()}, quantized


def load(engine, folder):
    """Runs in the server's process."""
    serving = import_module("serving")
    module = import_module(f"engine_{engine.replace('-', '_')}")
    try:
        return decoded(loaded_parameters(serving, module, folder))
    except Exception as error:  # Not all of them can be pickled.
        raise LoadError(traceback.format_exc()) from error


@torch.no_grad()
def loaded_parameters(serving, engine, folder):
    config = serving.engine_config(folder, engine.quantization_of(folder))
    dtype = config.model_config.dtype
    with serving.set_current_vllm_config(config), serving.set_default_torch_dtype(dtype):
        serving.start_one_rank()
        return serving.checkpoint_parameters(serving.load_strictly(config, engine), engine)


def decoded(parameters):
    quantized = {name for name, each in parameters.items() if each.dtype == torch.int8}
    values = {name: each.detach().float() for name, each in parameters.items()}
    for name in quantized:
        values[name] *= values.pop(f"{name}_scale")
        assert not values.pop(f"{name}_offset", torch.zeros(1)).any()
    return {name: each.numpy() for name, each in values.items()}, quantized
