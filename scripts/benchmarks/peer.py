"""The peers' way to do each job: `python -m benchmarks.peer JOB SRC DST [TEXT]` prints seconds.

It is a process of its own so that its memory can be measured, and times itself to leave out
the imports.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.entrypoints.convert import (
    CompressedTensorsDequantizer,
    FP8BlockDequantizer,
    convert_checkpoint,
)
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

from benchmarks.jobs import THREADS
from benchmarks.models import load_model
from benchmarks.samples import read_samples, write_samples

# What requant leaves in float, so that both do the same work.
FLOAT_MODULES = ["lm_head", "re:.*embed_tokens$", r"re:.*\.mlp\.gate$", r"re:.*\.kv_b_proj$"]


def fp8_to_bf16(source: Path, output: Path) -> None:
    convert_checkpoint(source, output, FP8BlockDequantizer.from_pretrained(source), device="cpu")


def fp8_to_w8a8(source: Path, output: Path) -> None:
    decoder = FP8BlockDequantizer.from_pretrained(source)
    model_free_ptq(source, output, "W8A8", ignore=FLOAT_MODULES, device="cpu", converter=decoder)


def fp8_to_w4a8(source: Path, output: Path) -> None:
    """It takes one scheme, so all is 4-bit; and it does not search for its scales."""
    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    scheme.weights.num_bits = 4
    decoder = FP8BlockDequantizer.from_pretrained(source)
    model_free_ptq(source, output, scheme, ignore=FLOAT_MODULES, device="cpu", converter=decoder)


def bf16_to_w8a8(source: Path, output: Path) -> None:
    model_free_ptq(source, output, "W8A8", ignore=FLOAT_MODULES, device="cpu")


def int4_to_bf16(source: Path, output: Path) -> None:
    convert_checkpoint(source, output, CompressedTensorsDequantizer(source), device="cpu")


def int4_to_w8a8(source: Path, output: Path) -> None:
    decoder = CompressedTensorsDequantizer(source)
    model_free_ptq(source, output, "W8A8", ignore=FLOAT_MODULES, device="cpu", converter=decoder)


def round_loaded(source: Path, output: Path, _text: Path) -> None:
    """Only a loaded model has its stacks of experts split, and so quantized."""
    model = load_model(source)
    oneshot(model=model, processor=object(), recipe=[plain_rounding()])
    model.save_pretrained(output, save_compressed=True)


def plain_rounding() -> Any:
    return QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])


def gptq(source: Path, output: Path, text: Path) -> None:
    rounding = GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
    run_steps(source, output, text, [rounding])


def smoothquant(source: Path, output: Path, text: Path) -> None:
    smooth_and_round(source, output, text, plain_rounding())


def smoothquant_experts(source: Path, output: Path, text: Path) -> None:
    """The default mappings leave out Granite's router, which reads the same norm as the experts."""
    mappings = [
        [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
        [["re:.*router$", "re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
    ]
    steps = [SmoothQuantModifier(smoothing_strength=0.8, mappings=mappings), plain_rounding()]
    # Only the norms are observed, so each expert need see only its own tokens, once.
    run_steps(source, output, text, steps, propagate_error=False, moe_calibrate_all_experts=False)


def smoothquant_gptq(source: Path, output: Path, text: Path) -> None:
    """llm-compressor's W8A8 example."""
    rounding = GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
    smooth_and_round(source, output, text, rounding)


def smoothquant_static(source: Path, output: Path, text: Path) -> None:
    """Asymmetric ranges over all the samples; the default observer is a moving average."""
    int8 = {"num_bits": 8, "type": "int", "observer": "static_minmax"}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "symmetric": True},
        "input_activations": int8 | {"strategy": "tensor", "symmetric": False},
    }
    ignore = ["lm_head", r"re:.*\.down_proj$"]
    rounding = QuantizationModifier(config_groups={"group_0": group}, ignore=ignore)
    # Only GPTQ has an error to propagate; here that second pass would repeat the first.
    smooth_and_round(source, output, text, rounding, propagate_error=False)


def w4a16_groups(**settings: Any) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64} | settings
    return {"group_0": {"targets": ["Linear"], "weights": weights}}


def gptq_w4a16(source: Path, output: Path, text: Path) -> None:
    rounding = GPTQModifier(config_groups=w4a16_groups(observer="mse"), ignore=["lm_head"])
    run_steps(source, output, text, [rounding])


def autoround_w4a16(source: Path, output: Path, text: Path) -> None:
    """It needs samples of one length. Its default batch of 8 takes hours on a CPU."""
    samples = read_samples(text)
    tokens, length = [token for sample in samples for token in sample], max(map(len, samples))
    windows = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    rounding = AutoRoundModifier(
        config_groups=w4a16_groups(), ignore=["lm_head"], batch_size=2, enable_torch_compile=False
    )
    with TemporaryDirectory() as scratch:
        run_steps(source, output, write_samples(Path(scratch, "text.jsonl"), windows), [rounding])


def smooth_and_round(
    source: Path, output: Path, text: Path, rounding: Any, **settings: Any
) -> None:
    steps = [SmoothQuantModifier(smoothing_strength=0.8), rounding]
    run_steps(source, output, text, steps, **settings)


def run_steps(source: Path, output: Path, text: Path, steps: list[Any], **settings: Any) -> None:
    """Loads the model as F32, which the peer rounds more finely than BF16."""
    model = load_model(source)
    samples = [{"input_ids": torch.tensor(sample)} for sample in read_samples(text)]
    oneshot(
        model=model,
        processor=object(),  # Unused with token ids, but without one it looks for a tokenizer.
        dataset=torch.utils.data.DataLoader(samples),
        recipe=steps,
        **settings,
    )
    model.save_pretrained(output, save_compressed=True)


RECIPES: dict[str, Callable[..., None]] = {
    "fp8-bf16": fp8_to_bf16,
    "fp8-w8a8": fp8_to_w8a8,
    "bf16-w8a8": bf16_to_w8a8,
    "int4-bf16": int4_to_bf16,
    "int4-w8a8": int4_to_w8a8,
    "fp8-w4a8": fp8_to_w4a8,
    "gptq-w4a16": gptq_w4a16,
    "autoround-w4a16": autoround_w4a16,
    "rounding": round_loaded,
    "gptq": gptq,
    "smoothquant": smoothquant,
    "smoothquant-experts": smoothquant_experts,
    "smoothquant-gptq": smoothquant_gptq,
    "smoothquant-static": smoothquant_static,
}


def main() -> None:
    job, *paths = sys.argv[1:]
    torch.set_num_threads(THREADS)
    start = time.perf_counter()
    RECIPES[job](*map(Path, paths))
    os.sync()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
