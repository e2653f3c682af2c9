"""What the comparisons share: building the `gpu` benchmark, and watching a case's memory."""

import json
import re
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pynvml

Row = dict[str, Any]
Command = Sequence[str | Path]
ROOT = Path(__file__).resolve().parent.parent


def benchmark(built: Path | None) -> Command:
    """The start of a command that runs the `gpu` benchmark, which is built unless one is given."""
    if built:
        return [built.resolve()]
    cargo: Command = ["cargo", "bench", "--manifest-path", ROOT / "Cargo.toml", "--bench", "gpu"]
    subprocess.run([*cargo, "--no-run"], check=True)
    return [*cargo, "--quiet", "--"]


def memory_in_use() -> tuple[int, int]:
    """By the driver's count, and by the kernel's, which leaves out the page cache."""
    (available,) = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used, -1024 * int(available)


def watch(command: Command) -> Row:
    """Its last line of JSON, with the peaks of memory until it ends or says that it is warm."""
    pynvml.nvmlInit()
    before = peaks = memory_in_use()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    stdout, stderr = process.stdout, process.stderr
    assert stdout and stderr
    is_warm = threading.Event()
    errors: list[str] = []

    def listen() -> None:
        for line in stderr:
            is_warm.set() if line.strip() == "warm" else errors.append(line)
        is_warm.set()

    threading.Thread(target=listen).start()
    while not is_warm.wait(0.01):
        driver, host = memory_in_use()
        peaks = max(peaks[0], driver), max(peaks[1], host)
    output = stdout.read()
    if process.wait():
        return {"error": "".join(errors[-20:])}
    printed: Row = json.loads(output.splitlines()[-1])
    return printed | {"driver_bytes": peaks[0] - before[0], "host_bytes": peaks[1] - before[1]}


def run(command: Command) -> Row:
    """A benchmark's only row, with its peaks of memory."""
    watched = watch(command)
    if "error" in watched:
        return watched
    row: Row = watched["rows"][0]
    driver = watched["driver_bytes"] - row.pop("taken_bytes", 0)
    return row | {"driver_bytes": driver, "host_bytes": watched["host_bytes"]}
