"""Draws step time against budget: cargo bench -- curve --json | python benches/plot_curve.py FILE"""

import json
import sys

import matplotlib.pyplot as plt

result = json.load(sys.stdin)
percents = [row["budget_percent"] for row in result["rows"]]
figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
for key, label, style in [
    ("step_ms", "measured", "o-"),
    ("predicted_ms", "predicted", "x:"),
    ("floor_ms", "floor", "k--"),
]:
    axes.plot(percents, [row[key] for row in result["rows"]], style, label=label)
axes.set(xlabel="budget, % of the model", ylabel="ms a step", xticks=percents, ylim=(0, None))
axes.set_title(f"The stack on {result['card']}")
axes.legend()
axes.grid(alpha=0.3)
figure.savefig(sys.argv[1], dpi=110)
