"""Our Ascend folders beside msModelSlim's, for the same model and calibration text."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close

from arithmetic import deq_scale_values
from cases import Case
from folders import CONFIG, DESCRIPTION, read_json, read_tensors
from models import DTYPES
from references import REFERENCES
from simulation import int8_layers

TARGETS = {"new": "vllm-ascend", "legacy": "ascend-legacy"}
pytestmark = pytest.mark.parametrize(
    "reference", [reference for reference in REFERENCES if reference.writer in TARGETS], ids=str
)

# Every difference that we intend: a regex for the reference's name, one for the difference.
INTENDED = [
    # Our checksums, and what lets a run continue.
    (".*", r"only ours: file (requant-manifest\.json|\.requant)"),
    # Its record of its recipe, which no loader reads.
    ("new-.*", r"only theirs: file default_best_practice\.yaml"),
    # transformers 4 and other readers look for {"format": "pt"}.
    (".*", "only ours: metadata format"),
    # The loaders declare these for static layers too, and the classic writer stores them.
    ("new-(w8a8-static|mixed).*", r"only ours: (tensor|description) .*\.weight_(scale|offset)"),
    # Only a recent MindIE finds the scheme without it.
    ("new-.*", "only ours: config quantize"),
    # MindIE takes Qwen3-MoE's attention to be static unless this says otherwise.
    (".*-qwen3-moe", "only ours: config attn_quantize"),
    # MindIE may take this for "quantize", the MLPs' scheme. Huawei's DeepSeek recipe does as we do.
    ("new-mixed-.*", "description model_quant_type: ours W8A8_DYNAMIC, theirs W8A8"),
    # We index even a lone shard, so that a missing one is noticed.
    ("legacy-.*", r"only ours: file quant_model_weight_\w+\.safetensors\.index\.json"),
    # MindIE has a default, and vllm-ascend would take it for the description.
    ("legacy-.*", "only theirs: config quantization_config"),
]


# Our static ranges, over its own. We add one-token samples, which widen them; and the classic
# writer clips, taking the mean of the samples' ranges.
WIDENING = (0.95, 2.2)
# Where one-token samples add little, as the layer's input depends on the token alone.
FIRST_LAYER, FIRST_WIDENING = "model.layers.0.self_attn.q_proj", (0.95, 1.1)


class Pair(NamedTuple):
    ours: Path | dict
    theirs: Path | dict


@pytest.fixture
def folders(reference, output_of, reference_of):
    case = Case(TARGETS[reference.writer], reference.model, reference.scheme, reference.dtype)
    return Pair(output_of(case), reference_of(reference))


@pytest.fixture
def layers(folders):
    ours, theirs = (int8_layers(read_tensors(folder)) for folder in folders)
    assert theirs
    return {module: Pair(ours[module], theirs[module]) for module in theirs}


@pytest.fixture
def epsilon(reference):
    """msModelSlim rounds every step to the model's dtype."""
    return torch.finfo(DTYPES[reference.dtype]).eps


def outline(folder):
    """All that a loader sees, but for the tensors' values."""
    (shard,) = folder.glob("*.safetensors")
    sections = {
        "file": dict.fromkeys(path.name for path in folder.iterdir()),
        "metadata": safe_open(shard, "pt").metadata() or {},
        "tensor": {name: (t.dtype, t.shape) for name, t in read_tensors(folder).items()},
        "description": read_json(folder, DESCRIPTION),
        "config": read_json(folder, CONFIG),
    }
    return {f"{kind} {k}": v for kind, section in sections.items() for k, v in section.items()}


def differences(ours, theirs):
    yield from (f"only ours: {key}" for key in ours.keys() - theirs.keys())
    yield from (f"only theirs: {key}" for key in theirs.keys() - ours.keys())
    for key in ours.keys() & theirs.keys():
        if ours[key] != theirs[key]:
            yield f"{key}: ours {ours[key]}, theirs {theirs[key]}"


def test_only_intended_differences(reference, folders):
    found = sorted(differences(*map(outline, folders)))
    intended = [pattern for scope, pattern in INTENDED if re.fullmatch(scope, str(reference))]

    assert [text for text in found if not any(re.fullmatch(p, text) for p in intended)] == []
    assert [p for p in intended if not any(re.fullmatch(p, text) for text in found)] == []


def test_float_tensors_are_equal(folders):
    ours, theirs = map(read_tensors, folders)
    description = read_json(folders.theirs, DESCRIPTION)

    for name, tensor in theirs.items():
        if description[name] == "FLOAT" or name.endswith("weight_offset"):
            assert torch.equal(ours[name], tensor), name


def test_weights_are_within_its_rounding(layers, epsilon):
    for module, (ours, theirs) in layers.items():
        if "weight_scale" in theirs:
            assert_close(ours["weight_scale"], theirs["weight_scale"], rtol=epsilon, atol=0)
        steps = (ours["weight"].int() - theirs["weight"].int()).abs()
        assert steps.max() <= 1, module
        assert steps.float().mean() < 20 * epsilon, module


def input_range(parts):
    return (torch.tensor([-128, 127]) - parts["input_offset"].float()) * parts[
        "input_scale"
    ].float()


def weight_step(parts):
    return deq_scale_values(parts["deq_scale"]) / parts["input_scale"].float()


def bias_in(parts):
    """The float bias that quant_bias stands for."""
    offset_term = parts["input_offset"].double() * parts["weight"].sum(1)
    return (parts["quant_bias"] + offset_term) * deq_scale_values(parts["deq_scale"])


def test_static_parts_are_within_its_rounding(reference, layers, epsilon):
    static = {module: pair for module, pair in layers.items() if "deq_scale" in pair.theirs}
    assert bool(static) == (reference.scheme in ("w8a8-static", "mixed"))

    for module, (ours, theirs) in static.items():
        # In FP16 its deq_scale is subnormal.
        gap = torch.finfo(DTYPES[reference.dtype]).tiny * epsilon / theirs["input_scale"].item()
        assert_close(weight_step(ours), weight_step(theirs), rtol=epsilon, atol=gap)
        step = max(deq_scale_values(parts["deq_scale"]).max() for parts in (ours, theirs))
        assert_close(bias_in(ours), bias_in(theirs), rtol=epsilon, atol=step)
        widening = input_range(ours) / input_range(theirs)
        least, most = FIRST_WIDENING if module == FIRST_LAYER else WIDENING
        assert least < widening.min() <= widening.max() < most, module
