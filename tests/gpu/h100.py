"""Takes code through Inductor for an H100, on a machine without a GPU. Nothing is run.

A backward pass fails on fake CUDA tensors, so the graphs are traced on the CPU and then moved to the GPU. The
stand-ins for the device stay in Inductor's caches, so use this in a process of its own.
"""

import copy
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.node import map_aggregate
from triton.backends.compiler import GPUTarget

from tests.runs import compiling_with

SHARED_BYTES = 232_448
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 << 30,
    shared_memory_per_block_optin=SHARED_BYTES,
    shared_memory_per_multiprocessor=233_472,
)
GPU = torch.device("cuda", 0)


@contextmanager
def lowering():
    """Meanwhile, compiled code gives empty tensors. Yields the list that gets each graph's code for the GPU."""
    sources = []

    def lower(graph, inputs):
        sources.append(_code_for_the_gpu(graph, TracingContext.get().fake_mode))
        return _giving_empty_tensors(graph)

    backend = aot_autograd(
        fw_compiler=lower,
        bw_compiler=lower,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    with (
        compiling_with(backend),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield sources


def _giving_empty_tensors(graph):
    placeholders = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    results = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]

    def run(inputs):
        known = {}
        for fake, real in zip(placeholders, inputs, strict=True):
            if isinstance(fake, torch.SymInt):
                known[fake.node.expr] = real

        def size(value):
            return int(value.node.expr.subs(known)) if isinstance(value, torch.SymInt) else value

        def empty(like):
            return torch.empty_strided([*map(size, like.shape)], [*map(size, like.stride())], dtype=like.dtype)

        return [empty(result) if isinstance(result, torch.Tensor) else size(result) for result in results]

    run._boxed_call = True
    return run


@contextmanager
def _standing_in():
    cuda = {
        "get_device_capability": lambda *_, **__: (9, 0),
        "get_device_properties": lambda *_: PROPERTIES,
        "current_device": lambda: 0,
    }
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: PROPERTIES),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
    ):
        yield


def _code_for_the_gpu(graph, fakes):
    def moved(value):
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
        return GPU if isinstance(value, torch.device) else value

    graph = copy.deepcopy(graph)
    with _standing_in(), fakes, V.set_fake_mode(fakes), torch.no_grad(), V.set_debug_handler(DebugContext()):
        for node in (node for module in graph.modules() for node in module.graph.nodes):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
            if "val" in node.meta:
                node.meta["val"] = map_aggregate(node.meta["val"], moved)
            if "flex_attention" in str(node.target):  # a CPU's has no backward pass, and so leaves this out
                options = [arg for arg in node.args if isinstance(arg, dict)]
                node.args = tuple({**arg, "OUTPUT_LOGSUMEXP": True} if arg is options[0] else arg for arg in node.args)
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        lowered = GraphLowering(graph, inputs, shape_env=fakes.shape_env)
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*inputs)
            return lowered.codegen()[0].value


def shared_bytes(source):
    """Build each Triton kernel of this code down to the GPU's machine code. Gives the shared memory that each needs."""
    needs = []
    with _standing_in():
        for name, code in re.findall(r"async_compile.triton\('(\w+)', '''(.*?)'''", source, re.DOTALL):
            kernel = getattr(PyCodeCache.load(code), name)
            kernel.precompile(warm_cache_only=True)
            builds = [getattr(result.kernel, "metadata", result.kernel) for result in kernel.compile_results]
            needs.append(min(build.shared for build in builds))
    return needs
