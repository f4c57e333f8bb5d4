"""Loads folders with MindIE, in an environment with transformers 4. mindie.py starts it.

For each line of JSON on stdin, it saves what the ranks hand to their C++ graphs in the file that
its argument names, and answers with null or with the error.
"""

import json
import sys
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch

import mindie_without_npu


def rope_of(model):
    config = model.config
    scaling = getattr(config, "rope_scaling_dict", None) or vars(config.rope_scaling)
    return {
        "rope_theta": model.rope_theta,
        "rope_type": "default"
        if scaling["factor"] == 1
        else scaling.get("rope_type") or scaling["type"],
        "factor": scaling["factor"],
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", 1),
    }


def caches_of(model):
    return [layer for layer in model.modules() if hasattr(layer, "k_quant_scale")]


def graphs_of(model):
    """The settings and the tensors of the model's graph, and then of the prediction layer's.
    Those of an INT8 cache are left out."""
    graphs = {}
    of_caches = [each.float() for cache in caches_of(model) for each in cache.parameters()]
    calls = torch.classes.ModelTorch.ModelTorch.return_value
    for settings, tensors in zip(
        calls.set_param.call_args_list, calls.set_weight.call_args_list, strict=True
    ):
        is_predictor = tensors.args[0] is getattr(model, "ascend_weight_mtp", None)
        slots = [slot for slot in tensors.args[0] if not any(map(slot.float().equal, of_caches))]
        graphs.setdefault(is_predictor, (json.loads(settings.args[0]), slots))
    return list(graphs.values())


def cache_scales_of(model):
    """Under the checkpoint's names."""
    return {
        f"model.layers.{number}.self_attn.{part}_proj.kv_cache_scale": scale.data
        for number, cache in enumerate(caches_of(model))
        for part, scale in (("k", cache.k_quant_scale), ("v", cache.v_quant_scale))
    }


def load_v32(folder):
    """Only MindIE's newer runtime has DeepSeek-V3.2. Gives each weight's dtype, on one rank."""
    runners = import_module("mindie_llm.runtime.model_runner.model_runner_exp")
    groups = import_module("mindie_llm.runtime.utils.distributed")
    routers = import_module("mindie_llm.runtime.models.deepseek_v32.router_deepseek_v32")
    routers.DeepseekV32Router._get_input_builder = MagicMock()
    runners.set_device = lambda *_: mindie_without_npu.CPU
    runners.init_distributed = lambda *_, **settings: groups.set_parallel_info_manager(
        groups.ParallelInfoManager(0, **settings)
    )
    one_rank = {"get_rank": lambda **_: 0, "get_world_size": lambda *_: 1, "new_group": MagicMock()}
    with patch.multiple(torch.distributed, **one_rank):
        runner = runners.ModelRunnerExp(
            model_name_or_path=folder,
            rank=0,
            local_rank=0,
            npu_id=0,
            world_size=1,
            load_tokenizer=False,
            max_seq_len=64,
            max_batch_size=1,
            role="prefill",
            num_speculative_tokens=0,
        )
        runner.load_weights()
    return {name: each.dtype for name, each in runner.model.named_parameters()}


def load_rank(folder, chip, rank, ranks, has_predictor):
    mindie_without_npu.start_rank(chip)
    if json.loads(Path(folder, "config.json").read_text())["model_type"] == "deepseek_v32":
        return load_v32(folder)
    runner = import_module("atb_llm.runner.model_runner").ModelRunner(
        folder, rank, ranks, num_speculative_tokens=int(has_predictor)
    )
    runner.load_weights()
    if text_model := getattr(runner.model, "language_model", None):
        text_model.init_ascend_weight()
        return {"graphs": graphs_of(text_model), "rope": text_model.mrope_section}
    runner.model.init_ascend_weight()
    model = runner.model
    return {"graphs": graphs_of(model), "rope": rope_of(model), "caches": cache_scales_of(model)}


def answer(folder, chip, ranks, has_predictor):
    try:
        loaded = [load_rank(folder, chip, rank, ranks, has_predictor) for rank in range(ranks)]
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    torch.save(loaded, sys.argv[1])
    return None


if __name__ == "__main__":
    replies = sys.stdout
    with redirect_stdout(sys.stderr):
        mindie_without_npu.install()
        for line in sys.stdin:
            print(json.dumps(answer(**json.loads(line))), file=replies, flush=True)
