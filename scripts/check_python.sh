#!/usr/bin/env bash
# Lints the Python scripts, and checks the types of those that are not tests.
set -euo pipefail
cd "$(dirname "$0")/.."

# These have no types yet.
UNCHECKED='^(scripts/check_against_(dinov2|transformers)\.py|benches/(flux/(compare|make_checkpoint|plot_timeline)|accelerate_llama|formats|plot_curve)|tests/fixtures/(flux/|fp8))'
tools=target/python-tools
[ -x $tools/bin/mypy ] || { python3 -m venv $tools && $tools/bin/pip install --quiet ruff mypy; }

mapfile -t files < <(git ls-files '*.py' | grep -vE "$UNCHECKED")
mapfile -t typed < <(printf '%s\n' "${files[@]}" | grep -v '^tests/')
$tools/bin/ruff check --no-cache --line-length 120 "${files[@]}"
$tools/bin/mypy --cache-dir $tools/cache --ignore-missing-imports --disallow-untyped-defs "${typed[@]}"
