"""Writes a FLUX.1-dev transformer in Q4_K and a LoRA for all its linears, of seeded random numbers, and inputs."""

import argparse
from pathlib import Path

import gguf
import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from original import shapes
from run_diffusers import GGUF, HEIGHTS, LORA
from safetensors.torch import save_file

RANK = 32
BLOCK, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]


def q4_k(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    """Random codes, with scales that centre them and give them the spread of a trained weight."""
    blocks = random.bit_generator.random_raw((rows * columns // BLOCK, BLOCK_BYTES // 8)).view(np.uint8)
    scale = 0.6 * columns**-0.5 / (32 * np.arange(16).std())
    # Each group's two 6-bit numbers are 32.
    blocks[:, :16] = [*np.array([scale, 7.5 * scale], np.float16).view(np.uint8), *[0xA0] * 8, *[0] * 4]
    return blocks.reshape(rows, -1)


def write_gguf(path: Path, blocks: tuple[int, int]) -> None:
    """As in published files, only the blocks' matrices are quantized."""
    writer, random = gguf.GGUFWriter(path, "flux"), np.random.default_rng(7)
    for name, shape in shapes(3072, 128, blocks, (64, 4096, 768)).items():
        if len(shape) == 1:
            writer.add_tensor(name, random.normal(name.endswith("scale"), 0.05, shape).astype(np.float32))
        elif "_blocks." in name:
            writer.add_tensor(name, q4_k(shape[0], shape[1], random), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
        else:
            writer.add_tensor(name, random.normal(0, 0.6 * shape[1] ** -0.5, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_lora(path: Path, model: torch.nn.Module) -> None:
    factors = {}
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear):
            factors[f"transformer.{name}.lora_A.weight"] = 0.01 * torch.randn(RANK, linear.in_features)
            factors[f"transformer.{name}.lora_B.weight"] = 0.01 * torch.randn(linear.out_features, RANK)
    save_file({name: factor.bfloat16() for name, factor in factors.items()}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, nargs=2, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    args = parser.parse_args()

    torch.manual_seed(7)
    double, single = args.blocks
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=double, num_single_layers=single, guidance_embeds=True)
    model.save_config(args.folder / "transformer")
    write_gguf(args.folder / GGUF, (double, single))
    write_lora(args.folder / LORA, model)
    inputs = {"prompt_embeds": (512, 4096), "pooled_prompt_embeds": (1, 768), "latents": (max(HEIGHTS) * 4, 64)}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in inputs.items()}
    save_file(tensors, args.folder / "tensors.safetensors")


if __name__ == "__main__":
    main()
