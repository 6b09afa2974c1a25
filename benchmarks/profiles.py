"""Where the time of one step goes."""

import time
from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

_ROWS, _NAME_CHARACTERS = 20, 70


class StepProfile:
    """Records from its creation until `finish`."""

    def __init__(self) -> None:
        self._on_gpu, self._profiler = torch.cuda.is_available(), profile()
        self._profiler.start()
        self._started = time.perf_counter()

    def finish(self) -> str:
        """A table of the GPU's kernels or else the CPU's operators, each without those that it calls."""
        total = 1e6 * (time.perf_counter() - self._started)
        self._profiler.stop()
        times, calls = Counter[str](), Counter[str]()
        for event in self._profiler.key_averages():
            if not self._on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation):
                name = _name_of(event.key)
                times[name] += event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
                calls[name] += event.count
        rows = times.most_common(_ROWS)
        rows.append(("All others", times.total() - sum(spent for _, spent in rows)))
        rows.append(("The GPU is idle" if self._on_gpu else "Outside any operator", total - times.total()))
        lines = [f"| {name} | {calls[name] or ''} | {spent / 1e3:.1f} | {spent / total:.1%} |" for name, spent in rows]
        return "\n".join(["| In one step | Calls | ms | Share |", "| --- | --- | --- | --- |", *lines]) + "\n"


def _name_of(key: str) -> str:
    """On a CPU, the time of the compiler's own kernels shows under the call of their graph."""
    is_graph = key.startswith(("## Call CompiledFxGraph", "CompiledFunction"))
    return "Compiled kernels" if is_graph else key[:_NAME_CHARACTERS]
