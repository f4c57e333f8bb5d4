"""What requant is asked to write for MindIE, and what of that it must refuse."""

from itertools import product
from typing import NamedTuple

from cases import REQUESTS as COMMON_REQUESTS
from cases import STATIC, Request

RTN = "--method rtn"
# Of a dense model, any down_proj may prove unsafe as a static layer, and stay float.
DENSE_STATIC = {"*": "w8a8-static", "*.down_proj": "w8a8-static float"}
MOE_STATIC = {"*": "w8a8", "*.self_attn.*": "w8a8-static"}
REQUESTS = {
    "float": Request("", {"*": "float"}),
    "w8a8": Request(f"{RTN} --scheme w8a8", {"*": "w8a8"}),
    "w8a16": COMMON_REQUESTS["w8a16"],
    "static": Request(f"{RTN} {STATIC}", DENSE_STATIC),
    "static-moe": Request(f"{RTN} {STATIC}", MOE_STATIC),
    "all-static": COMMON_REQUESTS["w8a8-static"],
    "default": Request("", {"*": "w8a8"}),
    "default-static": Request("", DENSE_STATIC),
    "default-static-moe": Request("", MOE_STATIC),
    "smooth-static-moe": Request(STATIC, MOE_STATIC),
    "best": COMMON_REQUESTS["best"],
    "skip": Request(
        f"{RTN} --skip *.0.self_attn.k_proj --skip *.1.*.down_proj",
        {"*": "w8a8", "*.0.self_attn.[qkv]_proj": "float", "*.1.*.down_proj": "float"},
    ),
    "float-attention": Request(
        f"{RTN} --skip *.self_attn.*", {"*": "w8a8", "*.self_attn.*": "float"}
    ),
    "float-predictor": Request(
        f"{RTN} --skip *.layers.2.*", {"*": "w8a8", "*.layers.2.*": "float"}
    ),
    "skip-pair": Request(f"{RTN} --skip *.0.self_attn.q_a_proj", {}),
    "skip-static-pair": Request(f"{RTN} {STATIC} --skip *.0.self_attn.q_a_proj", {}),
}


class Case(NamedTuple):
    model: str
    request: str
    chip: str = "910B"
    layout: str = "ascend"
    dtype: str = "bf16"  # The source's.

    def __str__(self):
        return "-".join(self)

    @property
    def command(self):
        return "convert" if self.request == "float" else "quantize"

    @property
    def flags(self):
        layout = [] if self.command == "convert" else ["--format", self.layout]
        return ["--device", self.chip, *layout, *REQUESTS[self.request].flags.split()]

    @property
    def keeps_weights(self):
        """Smoothing and rotation change them, and keep only what the model computes."""
        return self.command == "convert" or "rtn" in self.flags


def cases_of(table):
    """Each row stands for all combinations of its words."""
    return [Case(*values) for row in table for values in product(*map(str.split, row))]


DENSE = "llama mistral qwen2 qwen3"
LATENT = "deepseek-v2 deepseek-v3 kimi-k2"
MOE = f"mixtral qwen2-moe qwen3-moe ernie glm {LATENT}"
CHIPS, OLD_CHIPS = "910B 310P 910A", "310P 910A"
LAYOUTS = "ascend ascend-legacy"
ASKED = cases_of(
    [
        (f"{DENSE} {MOE}", "float", CHIPS),
        (DENSE, "w8a8 static w8a16", CHIPS, LAYOUTS),
        (MOE, "w8a8 static-moe w8a16", CHIPS, LAYOUTS),
        (DENSE, "w8a8 all-static w8a16", "910B", "ascend", "fp16"),
        (MOE, "w8a8 static-moe", "910B", "ascend", "fp16"),
        ("llama-tied qwen2-tied", "float w8a8 best"),
        ("llama qwen2", "skip"),
        ("llama-biased", "float w8a8 all-static"),
        (MOE, "float-attention smooth-static-moe"),
        (f"{DENSE} mixtral qwen2-moe qwen3-moe ernie {LATENT}", "default"),
        (DENSE, "default-static", OLD_CHIPS),
        ("mixtral", "default", "310P"),
        ("qwen2-moe", "default-static-moe", "310P"),
        ("deepseek-v3-mtp", "float w8a8 static-moe float-predictor"),
        ("glm-mtp", "float static-moe"),
        ("deepseek-v3 kimi-k2", "skip-pair skip-static-pair"),
    ]
)
# By a regex for the reason that requant gives. Where a case has several, any will do.
REFUSALS = {
    "unsupported on the 310P": [(f"glm {LATENT}", "float w8a8 static-moe w8a16", "310P", LAYOUTS)],
    "910A has kernels only for static": [
        (DENSE, "w8a8 w8a16", "910A", LAYOUTS),
        (MOE, "w8a8 static-moe w8a16", "910A", LAYOUTS),
    ],
    "no W8A16 on the 310P": [(f"{DENSE} {MOE}", "w8a16", "310P", LAYOUTS)],
    "no float bias on the 310P": [("qwen2 qwen2-moe", "w8a8", "310P", LAYOUTS)],
    "no W8A16 for this family": [(LATENT, "w8a16", "910B", LAYOUTS)],
    "attention only as static": [("glm", "w8a8 w8a16", "910B", LAYOUTS, "bf16 fp16")],
    "the scheme of its experts": [
        ("mixtral", "static-moe smooth-static-moe", CHIPS, LAYOUTS, "bf16 fp16")
    ],
    "bias": [("llama-biased", "float w8a8")],  # MindIE would leave it out.
    "q_a_proj": [("deepseek-v3 kimi-k2", "skip-pair skip-static-pair float-attention")],
}


def reasons_to_refuse(case):
    return "|".join(reason for reason, table in REFUSALS.items() if case in cases_of(table))


REFUSED = [case for case in ASKED if reasons_to_refuse(case)]
LOADED = [case for case in ASKED if case not in REFUSED]
