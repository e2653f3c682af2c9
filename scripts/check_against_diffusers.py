"""Checks `burn-offload image` against diffusers, with a real T5 and its real tokenizer.

The rest of the pipeline is tiny and random. Arguments go to the program.
Build it first: cargo build --release -p burn-offload-cli
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import save_file
from transformers import T5EncoderModel, T5Tokenizer

ROOT = Path(__file__).resolve().parent.parent
sys.dont_write_bytecode = True
sys.path.append(str(ROOT / "tests/fixtures/pipeline"))
import make


def main() -> None:
    pipe = make.pipeline(T5EncoderModel.from_pretrained(make.FLAN), T5Tokenizer.from_pretrained(make.FLAN))
    furthest = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pipe.save_pretrained(folder)
        save_file({"latents": make.noise()}, folder / "noise")
        pipe = make.reopened(folder)
        flags = {"model": folder, "latents": folder / "noise", "output": folder / "picture.png", "dtype": "f32"}
        sizes = {"height": make.HEIGHT, "width": make.WIDTH, "steps": make.STEPS}
        for prompt in [*make.PROMPTS, "ﬁve ½ Ｋites…\n\nover  東京"]:
            arguments = [f"--{key}={it}" for key, it in (flags | sizes | {"prompt": prompt}).items()]
            command = [str(ROOT / "target/release/burn-offload"), "image"]
            subprocess.run([*command, *arguments, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
            ours = np.asarray(Image.open(folder / "picture.png"), dtype=int)
            furthest = max(furthest, abs(ours - make.draw(pipe, prompt).numpy()).max())
    print(f"The pictures differ by at most {furthest} of 255.")
    sys.exit(int(furthest > 1))


if __name__ == "__main__":
    main()
