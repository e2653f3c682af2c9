"""FLUX's transformer under Black Forest Labs' names."""

Shapes = dict[str, tuple[int, ...]]


def shapes(width: int, head: int, blocks: tuple[int, int], inputs: tuple[int, int, int]) -> Shapes:
    """`inputs` are the widths of the latents, the text and the pooled text."""
    linears = {"img_in": (width, inputs[0]), "txt_in": (width, inputs[1]), "final_layer.linear": (inputs[0], width)}
    for name, length in [("time_in", 256), ("guidance_in", 256), ("vector_in", inputs[2])]:
        linears |= {f"{name}.in_layer": (width, length), f"{name}.out_layer": (width, width)}
    widths, norms = {"final_layer.adaLN_modulation.1": (2, 1)}, []
    for stream in (f"double_blocks.{index}.{it}" for index in range(blocks[0]) for it in ["img", "txt"]):
        own = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
        widths |= {f"{stream}_{name}": it for name, it in own.items()}
        norms.append(f"{stream}_attn.norm")
    for block in (f"single_blocks.{index}" for index in range(blocks[1])):
        widths |= {f"{block}.modulation.lin": (3, 1), f"{block}.linear1": (7, 1), f"{block}.linear2": (1, 5)}
        norms.append(f"{block}.norm")
    linears |= {name: (rows * width, columns * width) for name, (rows, columns) in widths.items()}
    found: Shapes = {f"{it}.{kind}_norm.scale": (head,) for it in norms for kind in ["query", "key"]}
    for name, shape in linears.items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return found
