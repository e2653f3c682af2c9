"""Checks that `embed` gives the embeddings of transformers' DINOv2 in f32.

Build the example first: cargo build --release -p burn-offload-examples --example embed
Without images it draws three, at a size that neither side need resample.
"""

import argparse
import json
import subprocess
import sys
import tempfile

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, BitImageProcessor

# The largest difference that passes, as a share of the largest value.
TOLERANCES = {"f32": 1e-4, "f16": 2e-2, "bf16": 1e-1}
# The two resamplers round a pixel differently here and there.
TOLERANCE_IF_RESAMPLED = 5e-2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="*")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--dtype", default="f32", choices=TOLERANCES)
parser.add_argument("--backend", default="cpu")
parser.add_argument("--embed", default="target/release/examples/embed")
args = parser.parse_args()


def draw(folder, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (4 << seed, 4 << seed, 3), dtype=np.uint8)
    path = f"{folder}/{seed}.png"
    Image.fromarray(coarse).resize((320, 256), Image.BICUBIC).save(path)
    return path


with tempfile.TemporaryDirectory() as folder:
    paths = args.images or [draw(folder, seed) for seed in range(3)]
    images = [Image.open(path) for path in paths]
    inputs = BitImageProcessor.from_pretrained(args.model)(images, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(args.model, dtype=torch.float32)(**inputs).pooler_output

    def embed(budget):
        command = [args.embed, "--json", "--model", args.model, "--dtype", args.dtype]
        command += ["--backend", args.backend, "--budget", budget, *paths]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    streamed, whole = embed("8MiB"), embed("128MiB")

found = torch.tensor(streamed["embeddings"])
difference = ((found - expected).abs().max() / expected.abs().max()).item()
cosine = torch.cosine_similarity(found, expected).min().item()
from_whole = ((found - torch.tensor(whole["embeddings"])).abs().max() / expected.abs().max()).item()
print(f"transport {streamed['report']['transport']}, {streamed['report']['streamed_bytes']} bytes streamed")
print(f"difference from transformers {difference:.2g}, least cosine {cosine:.6f}")
print(f"difference from a budget that holds the whole model {from_whole:.2g}")
is_resampled = any(min(image.size) != 256 for image in images)
sys.exit(not difference <= max(TOLERANCES[args.dtype], is_resampled * TOLERANCE_IF_RESAMPLED))
