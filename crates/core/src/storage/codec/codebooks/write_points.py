"""Writes the points of GGUF's codebooks as signed bytes. They are part of ggml's file format."""

from pathlib import Path

import numpy as np
from gguf import quants

# IQ1's points are in eighths, which is what its values are shifted by.
for name, factor in {"IQ1_S": 8, "IQ2_XXS": 1, "IQ2_XS": 1, "IQ2_S": 1, "IQ3_XXS": 1, "IQ3_S": 1}.items():
    kind = getattr(quants, name)
    kind.init_grid()
    (factor * kind.grid).astype(np.int8).tofile(Path(__file__).with_name(f"{name.lower()}.bin"))
