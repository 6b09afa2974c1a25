"""OpenMP's threads spin between kernels on an idle machine, and sleep on a busy one. benchmarks/ has the speeds."""

import subprocess
import sys

import pytest

from tests.commands import ROOT

SCRIPT = """
import os, resource, subprocess, sys, threading
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from samerun.device import threads

torch.set_num_threads(2)
values = torch.randn(2**20, generator=torch.Generator().manual_seed(0))

def sleeps():
    '''Whether the worker goes to sleep between kernels that are far less than its usual spin apart.'''
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(500):
        sums.add(values.sum().item())
        sum(range(2000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before > 250

def until(condition):
    while not condition():
        pass
    return True

sums, seen = set(), []
is_holding = lambda: any(thread.name == "samerun-idle-pool" for thread in threading.enumerate())
seen.append(until(lambda: not sleeps()))
with threads.sharing_cores(torch.device("cpu")):
    busy = [subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"]) for _ in range(2)]
    try:
        seen.append(until(lambda: sleeps() and is_holding()))
    finally:
        for process in busy:
            process.kill()
    threads._CROWDED_FRACTION = float("inf")  # as other tests may keep the machine busy
    seen.append(until(lambda: not is_holding()) and until(lambda: not sleeps()))
print(seen, len(sums), threading.active_count())
"""


@pytest.mark.slow
def test_threads_sleep_while_the_cores_are_crowded_and_give_the_same_bits(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert done.stdout == "[True, True, True] 1 1\n", done.stderr
