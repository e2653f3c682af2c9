"""Decodes with a Llama-3-8B shape under accelerate, to set beside `cargo bench -- llama`."""

import argparse
import json
import statistics
import time

import accelerate
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", default="4GiB", help="accelerate's max_memory for the GPU")
parser.add_argument("--tokens", type=int, default=3)
args = parser.parse_args()

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
torch.manual_seed(7)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = model.cpu().eval()
torch.cuda.empty_cache()
device_map = accelerate.infer_auto_device_map(
    model,
    max_memory={0: args.budget, "cpu": "64GiB"},
    no_split_module_classes=["LlamaDecoderLayer"],
)
model = accelerate.dispatch_model(model, device_map)

token, cache, seconds = 1, None, []
with torch.no_grad():
    for _ in range(args.tokens + 1):
        start = time.perf_counter()
        output = model(torch.tensor([[token]], device="cuda"), past_key_values=cache)
        token, cache = output.logits[0, -1].argmax().item(), output.past_key_values
        seconds.append(time.perf_counter() - start)

row = {"version": accelerate.__version__, "step_ms": 1e3 * statistics.median(seconds[1:])}
print(json.dumps({"benchmark": "accelerate", "card": torch.cuda.get_device_name(), "rows": [row]}))
