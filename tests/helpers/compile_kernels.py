"""Compile, without a GPU, the kernels that real calls launch. Run it as a module."""

import os

os.environ["TRITON_INTERPRET"] = "0"

from unittest import mock

import torch
import triton
from pytorch_metric_learning import losses
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import dml_dist
from dml_dist.fused.triton.backend import TritonBackend

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # the first is that of sm_86, which runs sm_80 code


def launches_of(call):
    launches = []

    def record(_, launch):
        launches.append(launch)
        for argument in launch.arguments[5:]:  # what the kernel would have written
            if isinstance(argument, torch.Tensor):
                argument.fill_(1)

    with (
        mock.patch.object(TritonBackend, "launch", record),
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
    ):
        call().backward()
    return launches


def compiled(launch, capability):
    kernel, options = launch.kernel, dict(launch.options)
    settings = {name: options.pop(name) for name in ("num_warps", "num_stages")}
    constants, hints = {}, {}

    def type_of(value, path):
        if isinstance(value, tuple):
            return tuple(type_of(item, (*path, place)) for place, item in enumerate(value))
        if value is None or kernel.params[path[0]].is_constexpr:
            constants[path] = value
            return "constexpr"
        if isinstance(value, torch.Tensor):
            hints[path] = [["tt.divisibility", 16]]  # as at a real launch, so that loads are pipelined
        return mangle_type(value)

    values = dict(zip(kernel.arg_names, launch.arguments, strict=False)) | options
    signature = {name: type_of(values[name], (place,)) for place, name in enumerate(kernel.arg_names)}
    source = ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=settings)


def calls():
    def rows(count, width, dtype):
        return torch.randn(count, width, dtype=dtype, requires_grad=True)

    def moco():
        queue = dml_dist.MoCoLoss(128, 2048, backend="triton").bfloat16()
        queue.enqueue(rows(2048, 128, torch.bfloat16))
        return queue(rows(1024, 128, torch.bfloat16), rows(1024, 128, torch.bfloat16))

    def towers(width):
        clip = dml_dist.TwoTowerLoss(
            losses.NTXentLoss(torch.nn.Parameter(torch.tensor(0.1))), backend="triton"
        )
        return lambda: clip(rows(40, width, torch.bfloat16), rows(40, width, torch.bfloat16))

    def queue(loss, width, dtype):
        memory = dml_dist.CrossBatchMemory(loss, width, 64, backend="triton")
        return lambda: memory(rows(40, width, dtype), torch.arange(40) % 4)

    yield from (moco, towers(256))
    yield queue(losses.SupConLoss(), 256, torch.float16)
    torch.set_float32_matmul_precision("high")
    yield queue(losses.CircleLoss(), 100, torch.float32)
    yield queue(losses.ContrastiveLoss(), 2048, torch.bfloat16)


def main():
    seen = set()
    for call in calls():
        for launch in launches_of(call):
            key = launch.kernel.__name__, str(launch.options)
            for capability, limit in SHARED_MEMORY.items() if key not in seen else ():
                binary = compiled(launch, capability)
                assert binary.asm["cubin"] and binary.metadata.shared <= limit, (key, binary.metadata.shared)
                print(f"sm_{capability} {key[0]} kind {launch.options['KIND']}")
            seen.add(key)


if __name__ == "__main__":
    main()
