"""The rows of the accuracy table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    """Its name is that of a job in `benchmarks.peer`."""

    title: str


@dataclass(frozen=True)
class Ours:
    title: str
    rival: str  # The row that its KL is divided by.
    flags: tuple[str, ...] = ()
    uses_stats: bool = True


STATIC = ("--scheme", "w8a8-static")
RECIPES: dict[str, Peer | Ours] = {
    "smoothquant-gptq": Peer("llm-compressor: SmoothQuant 0.8 + GPTQ"),
    "rtn": Ours(
        "requant: `--method rtn`", "smoothquant-gptq", ("--method", "rtn"), uses_stats=False
    ),
    "default": Ours("requant: default", "smoothquant-gptq"),
    "smoothquant-static": Peer("llm-compressor: SmoothQuant 0.8, static, down_proj float"),
    "static-down-float": Ours(
        "requant: static, down_proj float",
        "smoothquant-static",
        (*STATIC, "--layer", "*_proj=w8a8-static", "--skip", "*.down_proj"),
    ),
    "static": Ours("requant: `--scheme w8a8-static`", "smoothquant-static", STATIC),
}
