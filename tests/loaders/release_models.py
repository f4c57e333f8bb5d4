"""The releases' small models, made calm enough that rounding moves their logits only a little."""

import re

import torch

from families import VOCABULARY
from folders import edited_tensors
from release_folders import load_release, write_release
from releases import RELEASE_VARIANTS

# vLLM takes this epsilon for gpt-oss, whatever the config says.
MODELS = RELEASE_VARIANTS | {"gpt-oss": RELEASE_VARIANTS["gpt-oss"].changed(rms_norm_eps=1e-5)}
WITH_MTP = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "glm-5", "deepseek-v3.2", "glm-4.7-flash"]

_generator = torch.Generator().manual_seed(0)
CALIBRATION = torch.randint(VOCABULARY - 1, (4, 64), generator=_generator)  # No image token.
PROMPT = torch.randint(VOCABULARY - 1, (48,), generator=_generator)


def write_model(folder, name):
    """With outliers, so that smoothing changes much."""
    write_release(folder, MODELS[name], outliers=True, mtp=name in WITH_MTP)
    with edited_tensors(folder) as tensors:
        for key, tensor in tensors.items():
            if re.search(r"embed_tokens\.weight", key):
                tensor *= 8
            elif re.search(r"\.(q_b_proj|q_proj)\.weight", key):
                tensor /= 4
    return folder


@torch.no_grad()
def exact_logits(folder):
    return load_release(folder)(input_ids=PROMPT[None], use_cache=False).logits[0]


def error_of(logits, exact):
    """The relative L2 error of the median token: a few change experts, and move far."""
    return float(((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median())
