"""The rows of the accuracy table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Our KL is divided by the lowest of the group's peers.
Group = Literal["dynamic", "static", "w4a16", "w4a8"]


@dataclass(frozen=True)
class Peer:
    """Its name is that of a job in `benchmarks.peer` or `benchmarks.modelslim`."""

    title: str
    group: Group
    package: Literal["llmcompressor", "msmodelslim"] = "llmcompressor"


@dataclass(frozen=True)
class Ours:
    group: Group
    method: str
    flags: tuple[str, ...] = ()
    remark: str = ""

    @property
    def title(self) -> str:
        return f"requant: `--method {self.method}`{self.remark}"


def static_down_float(method: str) -> Ours:
    flags = ("--scheme", "w8a8-static", "--layer", "*_proj=w8a8-static", "--skip", "*.down_proj")
    return Ours("static", method, flags, ", static, down_proj float")


def static(method: str) -> Ours:
    return Ours("static", method, ("--scheme", "w8a8-static"), ", `--scheme w8a8-static`")


def w4a16(method: str) -> Ours:
    return Ours("w4a16", method, ("--scheme", "w4a16", "--group-size", "64"), ", W4A16")


def w4a8(method: str) -> Ours:
    return Ours("w4a8", method, ("--scheme", "w4a8", "--engine", "vllm-ascend"), ", W4A8")


# By default requant may keep a projection float. This peer then gets unrounded inputs there too.
ALL_INT8 = ("--layer", "*_proj=w8a8")
SPARED_PEER = "modelslim"

QWQ_STEPS = "msModelSlim: `quarot` + `iter_smooth` 0.5"
RECIPES: dict[str, Peer | Ours] = {
    "rounding": Peer("llm-compressor: rounding", "dynamic"),
    "smoothquant-experts": Peer("llm-compressor: SmoothQuant 0.8", "dynamic"),
    "smoothquant-gptq": Peer("llm-compressor: SmoothQuant 0.8 + GPTQ", "dynamic"),
    "modelslim": Peer(QWQ_STEPS, "dynamic", "msmodelslim"),
    "rtn": Ours("dynamic", "rtn"),
    "smooth": Ours("dynamic", "smooth", ALL_INT8),
    "best": Ours("dynamic", "best", ALL_INT8),
    "smooth-default": Ours("dynamic", "smooth", remark=", by default"),
    "best-default": Ours("dynamic", "best", remark=", by default"),
    "smoothquant-static": Peer(
        "llm-compressor: SmoothQuant 0.8, static, down_proj float", "static"
    ),
    "modelslim-static": Peer(f"{QWQ_STEPS}, static, down_proj float", "static", "msmodelslim"),
    "smooth-static-down-float": static_down_float("smooth"),
    "best-static-down-float": static_down_float("best"),
    "smooth-static": static("smooth"),
    "best-static": static("best"),
    "gptq-w4a16": Peer("llm-compressor: GPTQ with the `mse` observer, W4A16", "w4a16"),
    "autoround-w4a16": Peer("AutoRound: 200 steps, W4A16", "w4a16"),
    "rtn-w4a16": w4a16("rtn"),
    "smooth-w4a16": w4a16("smooth"),
    "best-w4a16": w4a16("best"),
    "modelslim-w4a8": Peer("msModelSlim: `flex_smooth_quant` + `ssz`, W4A8", "w4a8", "msmodelslim"),
    "rtn-w4a8": w4a8("rtn"),
    "smooth-w4a8": w4a8("smooth"),
    "best-w4a8": w4a8("best"),
}

# GPTQ is too slow for thousands of projections, and AutoRound for all but the smallest model.
W4A8_RECIPES = [name for name, recipe in RECIPES.items() if recipe.group == "w4a8"]
MIXTURE_PEERS = ["rounding", "smoothquant-experts"]
DENSE_RECIPES = [name for name in RECIPES if name not in MIXTURE_PEERS + W4A8_RECIPES]
RECIPES_BY_MODEL = {
    "135M": DENSE_RECIPES,
    "360M": [name for name in DENSE_RECIPES if name != "autoround-w4a16"],
    "1.7B": ["modelslim", "best", "best-default"],
    "granite": [*MIXTURE_PEERS, "rtn", "smooth", "best", *W4A8_RECIPES],
}


def rivals_of(name: str, among: Iterable[str]) -> list[str]:
    """The peers of a recipe's group. A peer has no rivals."""
    recipe = RECIPES[name]
    peers = [key for key in among if isinstance(RECIPES[key], Peer)]
    return [] if name in peers else [key for key in peers if RECIPES[key].group == recipe.group]
