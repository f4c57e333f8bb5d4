"""Lets MindIE's Python half be imported and run on a CPU. Its C++ graphs are mocks."""

import sys
from importlib import import_module
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

from mock_importer import MockImporter

MOCKED = [
    "PIL",
    "_cpu_logits_handler",
    "_libatb_torch",
    "acl",
    "av",
    "cv2",
    "llm_datadist",
    "mie_ops",
    "mindie_llm.runtime.ops.mie_ops",
    "mindie_llm.text_generator",
    "ms_service_profiler",
    "numba",
    "torch_npu",
    "torchair",
]
SOC_VERSIONS = {"910B": 221, "310P": 202, "910A": 101}
CPU = torch.device("cpu")


def on_cpu(argument):
    return CPU if isinstance(argument, str) and argument.startswith("npu") else argument


class CpuForNpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = {key: on_cpu(value) for key, value in (kwargs or {}).items()}
        return function(*map(on_cpu, args), **kwargs)


def unchanged(tensor, *_, **__):
    return tensor


def nothing(*_, **__):
    pass


def masked_fill(tensor, mask, value):
    """MindIE fills FP16 with F32's lowest number, which a CPU refuses."""
    return tensor.float().masked_fill(mask, value).to(tensor.dtype)


def fake_group(rank, _npu_id, world_size):
    return import_module("atb_llm.utils.dist").FakeGroup(rank, world_size), CPU


REPLACEMENTS = {
    "torch": {"npu": MagicMock(), "classes": MagicMock(), "masked_fill": masked_fill},
    "torch_npu": {"npu_format_cast": unchanged, "npu_format_cast_": unchanged},
    "atb_llm.utils.initial": {"execute_command": lambda _: "", "load_atb_speed": nothing},
    "atb_llm.utils.dist": {"initialize_distributed": fake_group},
    "atb_llm.utils.memory_utils": {"check_npu_mem": nothing},
    # These hold token ids, some of them built in, against a vocabulary of real size.
    "atb_llm.models.base.router": {"check_value": nothing, "check_eos": nothing},
    # Tokenizers and processors of images, which the small models lack.
    "atb_llm.models.base.flash_causal_multimodal": {"safe_from_pretrained": MagicMock()},
    "atb_llm.models.qwen3_vl.router_qwen3_vl": {"safe_from_pretrained": MagicMock()},
    "atb_llm.models.qwen3_vl.modeling_qwen3_vl_vit": {"AtbGraph": MagicMock()},
}


def install():
    for module in ("generation.utils", "models.auto.processing_auto"):
        import_module(f"transformers.{module}")  # Before it can find the mocks.
    sys.meta_path.insert(0, MockImporter(MOCKED))
    torch.Tensor.npu = unchanged
    CpuForNpu().__enter__()
    for module, members in REPLACEMENTS.items():
        for name, member in members.items():
            setattr(import_module(module), name, member)


def start_rank(chip):
    """Forgets the last one. MindIE expects a process for each, and keeps tensors by name."""
    torch.classes.reset_mock()
    import_module("mindie_llm.runtime.utils.loader.default_model_loader")._global_param_dict = None
    import_module("torch_npu")._C._npu_get_soc_version = lambda: SOC_VERSIONS[chip]
    import_module("atb_llm.utils.layers.linear.linear_utils").LinearUtils.set_soc_info()
