"""Times one of diffusers' modes on what make_checkpoint.py or make_variants.py wrote, and prints a line of JSON."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig
from safetensors.torch import load_file, save_file

HEIGHTS = [576, 1024]
GGUF, LORA = "Q4_K.gguf", "lora.safetensors"
SIGMA, GUIDANCE, COLUMNS, STEPS = 0.5, 4.0, 64, 5


@torch.no_grad()
def forward(model: FluxTransformer2DModel, tensors: dict[str, torch.Tensor], height: int) -> torch.Tensor:
    tokens = torch.arange(height // 16 * COLUMNS, device="cuda")
    (velocity,) = model(
        tensors["latents"][None, : len(tokens)],
        tensors["prompt_embeds"][None],
        tensors["pooled_prompt_embeds"],
        timestep=torch.tensor([SIGMA], device="cuda"),
        guidance=torch.tensor([GUIDANCE], device="cuda"),
        img_ids=torch.stack([0 * tokens, tokens // COLUMNS, tokens % COLUMNS], 1),
        txt_ids=torch.zeros(len(tensors["prompt_embeds"]), 3, dtype=torch.long, device="cuda"),
        return_dict=False,
    )
    torch.cuda.synchronize()
    return velocity[0]


def load(args: argparse.Namespace, spill: str) -> FluxTransformer2DModel:
    folder, settings = str(args.folder / "transformer"), {"torch_dtype": torch.bfloat16}
    if args.gguf:
        settings |= {"config": folder, "quantization_config": GGUFQuantizationConfig(torch.bfloat16)}
        model = FluxTransformer2DModel.from_single_file(str(args.folder / GGUF), **settings)
    else:
        model = FluxTransformer2DModel.from_pretrained(folder, **settings)
    if args.fp8:
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    if args.level is None:
        return model.cuda()
    model.enable_group_offload(
        torch.device("cuda"),
        offload_type=f"{args.level}_level",
        num_blocks_per_group=1 if args.level == "block" else None,
        use_stream=True,
        record_stream=args.record_stream,
        offload_to_disk_path=spill if args.disk else None,
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--height", type=int, choices=HEIGHTS, default=HEIGHTS[0])
    parser.add_argument("--level", choices=["block", "leaf"], help="without it, the model is resident")
    for flag in ["--record-stream", "--fp8", "--disk", "--gguf"]:
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()

    tensors = load_file(args.folder / "tensors.safetensors", device="cuda")
    with tempfile.TemporaryDirectory(dir=args.folder) as spill:
        start = time.perf_counter()
        model = load(args, spill)
        forward(model, tensors, args.height)
        set_up, seconds = time.perf_counter() - start, []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            velocity = forward(model, tensors, args.height)
            seconds.append(time.perf_counter() - start)
        print("warm", file=sys.stderr, flush=True)

    # With GGUF, the first run gives the output that later ones are compared with.
    name = f"velocity_{args.height}"
    if (expected := tensors.get(name)) is None:
        save_file(tensors | {name: velocity.contiguous()}, args.folder / "with_velocity")
        (args.folder / "with_velocity").replace(args.folder / "tensors.safetensors")
    row = {
        "version": diffusers.__version__,
        "step_ms": 1e3 * statistics.median(seconds[1:]),
        "set_up_s": set_up,
        "stored_bytes": sum(it.nbytes for it in model.parameters()),
        "allocated_bytes": torch.cuda.max_memory_allocated(),
    }
    if expected is not None:
        row["difference_from_resident"] = ((velocity - expected.float()).abs().max() / expected.abs().max()).item()
    print(json.dumps({"card": torch.cuda.get_device_name(), "rows": [row]}), flush=True)


if __name__ == "__main__":
    main()
