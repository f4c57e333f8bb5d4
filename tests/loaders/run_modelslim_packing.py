"""What msModelSlim's writer makes of W4A8 weights: run_modelslim_packing.py IN OUT

IN has each module's values and scales. It runs in msModelSlim's own environment.
"""

import sys

import torch
from msmodelslim.core.quant_service.modelslim_v1.save.utils.pack import (
    process_scale,
    w4a8_pack_int4,
)

if __name__ == "__main__":
    tensors = {}
    for module, (values, scales) in torch.load(sys.argv[1]).items():
        tensors[f"{module}.weight"] = w4a8_pack_int4((values / scales).round().to(torch.int8))
        tensors[f"{module}.scale_bias"] = process_scale(module, values, 16)
    torch.save(tensors, sys.argv[2])
