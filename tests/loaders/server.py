"""One process for each engine: importing vLLM is slow, and vllm-ascend replaces parts of it."""

import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context

import torch

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "VLLM_TARGET_DEVICE": "cpu",
}


class LoadError(Exception):
    """The engine did not take the folder."""


def prepare(scratch):
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(scratch))


def serve(engine, folder, tokens, arguments):
    serving = import_module("serving")
    module = import_module(f"engine_{engine.replace('-', '_')}")
    try:
        return serving.serve(module, folder, tokens, **arguments)
    except Exception as error:  # Not all of them can be pickled.
        raise LoadError(f"{type(error).__name__}: {error}") from error


class Server(ProcessPoolExecutor):
    def __init__(self, engine, scratch):
        super().__init__(1, get_context("spawn"), prepare, (scratch,))
        self.engine = engine

    def run(self, folder, tokens, **arguments):
        """The scheme of each of the engine's projections, and the logits."""
        served = self.submit(serve, self.engine, folder, tokens.tolist(), arguments)
        schemes, logits = served.result()
        return schemes, torch.from_numpy(logits)
