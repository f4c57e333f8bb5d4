"""The rows of the accuracy table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Our KL is divided by the lowest of the group's peers.
Group = Literal["dynamic", "static"]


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


QWQ_STEPS = "msModelSlim: `quarot` + `iter_smooth` 0.5"
RECIPES: dict[str, Peer | Ours] = {
    "rounding": Peer("llm-compressor: rounding", "dynamic"),
    "smoothquant-experts": Peer("llm-compressor: SmoothQuant 0.8", "dynamic"),
    "smoothquant-gptq": Peer("llm-compressor: SmoothQuant 0.8 + GPTQ", "dynamic"),
    "modelslim": Peer(QWQ_STEPS, "dynamic", "msmodelslim"),
    "rtn": Ours("dynamic", "rtn"),
    "smooth": Ours("dynamic", "smooth"),
    "best": Ours("dynamic", "best"),
    "smoothquant-static": Peer(
        "llm-compressor: SmoothQuant 0.8, static, down_proj float", "static"
    ),
    "modelslim-static": Peer(f"{QWQ_STEPS}, static, down_proj float", "static", "msmodelslim"),
    "smooth-static-down-float": static_down_float("smooth"),
    "best-static-down-float": static_down_float("best"),
    "smooth-static": static("smooth"),
    "best-static": static("best"),
}

# GPTQ is too slow for thousands of projections, and msModelSlim has no adapter for Granite.
MIXTURE_PEERS = ["rounding", "smoothquant-experts"]
MIXTURE_RECIPES = [*MIXTURE_PEERS, "rtn", "smooth", "best"]
DENSE_RECIPES = [name for name in RECIPES if name not in MIXTURE_PEERS]


def rivals_of(name: str, among: Iterable[str]) -> list[str]:
    """The peers of a recipe's group. A peer has no rivals."""
    recipe = RECIPES[name]
    peers = [key for key in among if isinstance(RECIPES[key], Peer)]
    return [] if name in peers else [key for key in peers if RECIPES[key].group == recipe.group]
