"""Compares the public API, as cargo-public-api lists it, with its snapshot.

A line that goes or changes is a break. After an addition, pass --update.
"""

import difflib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SNAPSHOT = ROOT / ".ci/public-api.txt"
TOOLS = ROOT / "target/rust-tools"
LISTER = TOOLS / "bin/cargo-public-api"
# Only rustdoc gets this variable. Under it, cargo would build every dependency again.
RUSTDOC = '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n'
# Users cannot name these modules, so a move between them is no change.
OWN_MODULES = re.compile(r"\bburn_offload(_core|_kernels|_ops|_text)?(::[a-z_]+)*::(?=[A-Z])")
SUBJECT = re.compile(r"^impl.* for (\w+)|^impl\S* (\w+)|\bpub (?:[a-z]+ )*(\w+)")
# These come and go with the compiler.
UNSTABLE_TRAITS = re.compile(r"core::marker::(Freeze|UnsafeUnpin|StructuralPartialEq) for")


def output_of(*command: str | Path, **variables: str) -> str:
    env = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def items(package: str, target: Path) -> list[str]:
    rustdoc = TOOLS / "rustdoc"
    rustdoc.write_text(RUSTDOC)
    rustdoc.chmod(0o755)
    as_json = ["-Z", "unstable-options", "--output-format", "json"]
    output_of("cargo", "rustdoc", "--locked", "--lib", "-p", package, "--", *as_json, RUSTDOC=str(rustdoc))
    described = target / f"doc/{package.replace('-', '_')}.json"
    lines = output_of(LISTER, "--omit", "blanket-impls", "--rustdoc-json", described).splitlines()
    return [OWN_MODULES.sub("", line) for line in lines if not UNSTABLE_TRAITS.search(line)]


def subject(line: str) -> str:
    """The type that a line is about."""
    found = SUBJECT.search(line)
    return next(filter(None, found.groups())) if found else ""


def main() -> None:
    if not LISTER.exists():
        output_of("cargo", "install", "--locked", "--debug", "--root", TOOLS, "cargo-public-api@0.52.0")
    metadata = json.loads(output_of("cargo", "metadata", "--no-deps", "--format-version", "1"))
    target = Path(metadata["target_directory"])
    core, lines = items("burn-offload-core", target), []
    kernels, text = items("burn-offload-kernels", target), items("burn-offload-text", target)
    borrowers = {"burn-offload": core + kernels, "burn-offload-ops": kernels, "burn-offload-pipelines": text}
    for name, parts in borrowers.items():
        (package,) = (it for it in metadata["packages"] if it["name"] == name)
        own = items(name, target)
        # rustdoc does not describe what a crate re-exports from another, or gives a name of its own.
        borrowed = {subject(line) for line in own if line.startswith(("pub use ", "pub type "))}
        lines += [f"{name} has the feature {feature}" for feature in sorted(package["features"])]
        lines += dict.fromkeys(own + [line for line in parts if subject(line) in borrowed])

    if "--update" in sys.argv:
        SNAPSHOT.write_text("\n".join(lines) + "\n", encoding="utf-8")
    expected = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    if changes := list(difflib.unified_diff(expected, lines, "snapshot", "now", lineterm="")):
        sys.exit("\n".join(changes) + "\n\n" + __doc__.splitlines()[-1])


if __name__ == "__main__":
    main()
