"""Measures whether wgpu can move a weight while a kernel runs. It needs the `wgpu` package.

Each round runs two kernels, of which the second needs the first, and moves one weight between them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import wgpu

BYTES, ROUNDS, REPEATS = 64 << 20, 16, 8
COMPUTE = """
@group(0) @binding(0) var<storage, read_write> weights: array<f32>;
@group(0) @binding(1) var<storage, read_write> sums: array<f32>;
@compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var x = sums[id.x] + weights[id.x];
    for (var i = 0; i < 6000; i++) { x = x * 0.999 + 1.0; }
    sums[id.x] = x;
}"""
FETCH = """
@group(0) @binding(0) var<storage, read> host: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> slot: array<vec4<u32>>;
@compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    for (var i = id.x; i < arrayLength(&host); i += 16384u) { slot[i] = host[i]; }
}"""


@dataclass
class Kernel:
    pipeline: wgpu.GPUComputePipeline
    bindings: wgpu.GPUBindGroup
    groups: int


@dataclass
class Copy:
    source: wgpu.GPUBuffer
    target: wgpu.GPUBuffer


Work = Kernel | Copy

adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
device = adapter.request_device_sync(required_features=["mappable-primary-buffers"])


def buffer(mapping: int = 0) -> wgpu.GPUBuffer:
    usage = wgpu.BufferUsage
    return device.create_buffer(size=BYTES, usage=usage.COPY_DST | usage.COPY_SRC | usage.STORAGE | mapping)


def kernel(code: str, groups: int, *buffers: wgpu.GPUBuffer) -> Kernel:
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": device.create_shader_module(code=code)})
    entries = [{"binding": index, "resource": {"buffer": it}} for index, it in enumerate(buffers)]
    return Kernel(pipeline, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries), groups)


def record(works: Sequence[Work]) -> wgpu.GPUCommandBuffer:
    encoder = device.create_command_encoder()
    # Adjacent kernels share a pass, as in CubeCL.
    for is_pass, run in groupby(works, lambda it: isinstance(it, Kernel)):
        if not is_pass:
            for copy in (it for it in run if isinstance(it, Copy)):
                encoder.copy_buffer_to_buffer(copy.source, 0, copy.target, 0, BYTES)
            continue
        kernels = encoder.begin_compute_pass()
        for it in (it for it in run if isinstance(it, Kernel)):
            kernels.set_pipeline(it.pipeline)
            kernels.set_bind_group(0, it.bindings)
            kernels.dispatch_workgroups(it.groups)
        kernels.end()
    return encoder.finish()


def seconds(works: Sequence[Work], repeats: int) -> float:
    submissions = [record(works) for _ in range(repeats)]
    start = time.perf_counter()
    for it in submissions:
        device.queue.submit([it])
    device.queue.read_buffer(sums, 0, 4)
    return time.perf_counter() - start


def milliseconds(works: Sequence[Work]) -> float:
    """A difference, which leaves out the read at the end."""
    few, many = (min(seconds(works, repeats) for _ in range(2)) for repeats in (2, 2 + REPEATS))
    return 1e3 * (many - few) / REPEATS


window, sums, hosts = buffer(), buffer(), [buffer(wgpu.BufferUsage.MAP_READ) for _ in range(ROUNDS)]
compute = kernel(COMPUTE, 4096, window, sums)
places = {"The window, which the kernels read": [window] * ROUNDS, "A buffer for each weight": [buffer() for _ in range(ROUNDS)]}
print(f"{adapter.summary}\n\n| A weight moves by | Into | Moves alone | Kernels alone | Both |\n|---|---|---|---|---|")
for place, targets in places.items():
    ends = list(zip(hosts, targets, strict=True))
    ways: dict[str, list[Work]] = {"A copy": [Copy(*it) for it in ends], "A kernel": [kernel(FETCH, 64, *it) for it in ends]}
    for way, moves in ways.items():
        both = [work for move in moves for work in (compute, move, compute)]
        times = [milliseconds(moves), milliseconds([compute] * 2 * ROUNDS), milliseconds(both)]
        print(f"| {way} | {place} | " + " | ".join(f"{it:.1f} ms" for it in times) + " |")
