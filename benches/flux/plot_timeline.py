"""Draws one step of a timeline from compare.py's --traces: plot_timeline.py TRACE PICTURE."""

import json
import sys

import matplotlib.pyplot as plt

LANES = {"copy": "Link", "compute": "Compute", "stall": "Host waits"}
COLOURS = {"transformer_blocks": "#0072b2", "single_transformer_blocks": "#e69f00"}

with open(sys.argv[1]) as file:
    spans = [it for it in json.load(file)["traceEvents"] if it.get("cat") in LANES]
computes = [it for it in spans if it["cat"] == "compute"]
# A step begins with the first span after the single blocks. The shortest of the last few has no
# pause between steps in it.
starts = [
    after["ts"]
    for before, after in zip(computes, computes[1:])
    if after["name"].startswith("transformer_") and not before["name"].startswith("transformer_")
]
start, end = min(list(zip(starts, starts[1:]))[-4:], key=lambda step: step[1] - step[0])

figure, axes = plt.subplots(figsize=(10, 2.6), layout="constrained")
for row, lane in enumerate(LANES):
    shown = [it for it in spans if it["cat"] == lane and start - it["dur"] < it["ts"] < end]
    bars = [((it["ts"] - start) / 1e3, it["dur"] / 1e3) for it in shown]
    colours = [COLOURS.get(it["name"].split(".")[0], "grey") for it in shown]
    axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=colours, linewidth=0)
axes.set(xlim=(0, (end - start) / 1e3), xlabel="ms", yticks=range(len(LANES)), yticklabels=LANES.values())
axes.invert_yaxis()
keys = [plt.Rectangle((0, 0), 1, 1, color=it) for it in COLOURS.values()]
figure.legend(keys, ["Double-stream blocks", "Single-stream blocks"], loc="outside upper right", ncols=2, frameon=False)
figure.savefig(sys.argv[2], dpi=110)
