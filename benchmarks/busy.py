"""The table of `benchmarks.speed` that is about sharing the cores with another process."""

import os
import signal
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks import loops
from benchmarks.race import Contender, Pacer, print_table, race
from benchmarks.workload import Workload

_SPINS_WHILE_PARENT_LIVES = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def beside_a_busy_process(workload: Workload, steps_a_round: int, rounds: int) -> None:
    cases = {
        "alone": (False, False),
        "alone, spinning": (False, True),
        "beside a busy process": (True, False),
        "beside a busy process, spinning": (True, True),
    }
    contenders = {name: Contender(partial(_train, workload, *case)) for name, case in cases.items()}
    records = race(contenders, rounds, steps_a_round)
    print(f"GPT {workload}. Spinning is OpenMP's default, without samerun's watch for a busy machine.\n")
    rival = records.pop("alone, spinning")
    print_table(["samerun", "Speed over alone, spinning"], [[name, r.speed_over(rival)] for name, r in records.items()])


def _train(workload: Workload, has_neighbour: bool, spins: bool, tick: Pacer) -> None:
    if spins:
        os.environ["GOMP_SPINCOUNT"] = "300000"  # the default, which libgomp has taken already
    if not has_neighbour:
        loops.with_samerun(workload, {}, tick)
    # In a process group of its own, which gets SIGHUP if it is paused when this process is killed.
    neighbour = subprocess.Popen([sys.executable, "-c", _SPINS_WHILE_PARENT_LIVES], process_group=0)

    def pausing_tick(loss: Any) -> None:
        neighbour.send_signal(signal.SIGSTOP)  # for the other contenders' turns
        tick(loss)
        neighbour.send_signal(signal.SIGCONT)

    loops.with_samerun(workload, {}, pausing_tick)
