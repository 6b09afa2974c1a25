"""Elastic torchrun, with network namespaces for hosts."""

import ctypes
import os
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import samerun
from samerun.checkpoint.store import find_checkpoint
from samerun.distributed.cpu_group import CpuGroup
from tests.commands import TORCHRUN, Command, wait_until
from tests.engine.staged import Stage
from tests.runs import logged

STEPS = 20
SETTINGS = "exact=true", f"duration={STEPS} steps", "batch.size=16", "checkpoint.every=100 steps", "log.every=2 steps"
"""Eight micro-batches, which three ranks cannot share equally, and no checkpoint but those that a loss brings."""


class Gate(samerun.Hook):
    """Holds the run in a backward pass, so that the test decides what happens there.

    The file `gate` gives a number of ranks and a step. The run is held in that step, and in any step on another number
    of ranks, until the file changes or torchrun stops it. In `notes` each rank tells which steps it has reached and
    finished.
    """

    def __init__(self):
        self.total, self._folder, self._step = 0.0, Path(os.environ["STAGE"]), 0
        self._size = int(os.environ.get("WORLD_SIZE", 1))

    def before_backward(self, event):
        if event.step == self._step:
            return
        self._step, gate = event.step, (self._folder / "gate").read_text()
        self._note("reached", event)
        size, step = map(int, gate.split())
        if event.step == step or self._size != size:
            wait_until(lambda: (self._folder / "gate").read_text() != gate or event.trainer._loop.stop.signal)

    def after_step(self, event):
        self._note("finished", event)
        self.total += float(event.metrics["loss"])
        event.log("total", self.total)  # so that the log shows a hook's state

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def _note(self, what, event):
        with (self._folder / "notes").open("a") as file:
            file.write(f"{what} {event.step} {self._size} {event.trainer.rank} {os.getpid()}\n")


class Cluster:
    """Hosts on a bridge, which has a namespace of its own. Each namespace lasts as long as its `cat`.

    torchrun numbers the ranks by address, so the first host has rank 0. The last one has the rendezvous endpoint.
    """

    def __init__(self, stack, stage, hosts):
        self._stack, self.stage, self._hosts, self.agents = stack, stage, hosts, {}
        self._switch, *self._namespaces = (self._new_namespace() for _ in range(1 + hosts))
        ip(self._switch, "link add switch type bridge", "link set switch up")
        for host, namespace in enumerate(self._namespaces):
            wire = f"link add port{host} type veth peer name wire netns {namespace}"
            ip(self._switch, wire, f"link set port{host} master switch up")
            ip(namespace, f"address add {address(host)}/24 dev wire", "link set wire up", "link set lo up")
        (stage.folder / "notes").touch()

    def _new_namespace(self):
        holder = self._stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        self._stack.callback(holder.kill)
        wait_until(lambda: not Path(f"/proc/{holder.pid}/ns/net").samefile("/proc/self/ns/net"))
        return holder.pid

    def start(self, *hosts):
        last = self._hosts - 1
        timing = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=5"
        environ = {"GLOO_SOCKET_IFNAME": "wire", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        for host in hosts:
            agent = Command(
                *(f"--nnodes={self._hosts // 2}:{self._hosts}", "--max-restarts=9", f"--local-addr={address(host)}"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={address(last)}"),
                f"--rdzv-conf=is_host={int(host == last)},{timing}",
                *("-m", "samerun", "train", self.stage.config, *overrides(), "--layout=ddp=auto"),
                "parallel.timeout=10 seconds",
                module=TORCHRUN,
                environ=environ | {"STAGE": str(self.stage.folder)},
                prepare=partial(enter, self._namespaces[host]),
            )
            self.agents[host] = self._stack.enter_context(agent)

    def set_link(self, host, state):
        """At the switch, so that the host's packets vanish without an error."""
        ip(self._switch, f"link set port{host} {'master switch' if state == 'up' else 'nomaster'}")

    def open_gate(self, size, step):
        (self.stage.folder / "gate.partial").write_text(f"{size} {step}")
        (self.stage.folder / "gate.partial").rename(self.stage.folder / "gate")

    def await_gate(self, size, step):
        """Gives the process id of each rank, once `size` ranks are in that step."""

        def ranks():
            return {rank: pid for *place, rank, pid in self.notes("reached") if place == [step, size]}

        self.agents[self._hosts - 1].wait_until(lambda: len(ranks()) == size)
        return ranks()

    def notes(self, what):
        lines = (line.split() for line in (self.stage.folder / "notes").read_text().splitlines())
        return [tuple(map(int, numbers)) for word, *numbers in lines if word == what]

    def has(self, host, pid):
        return pid in [process.pid for process in self.agents[host].processes()]

    def assert_ends_like_one_process(self, folder):
        assert [agent.finish() for agent in self.agents.values()] == [0] * len(self.agents)
        folder.mkdir()
        (folder / "gate").write_text("1 0")
        with Stage(folder).train("single", *overrides(), environ={"STAGE": str(folder)}) as command:
            assert command.finish() == 0
        assert result_of(self.stage.run_dir) == result_of(folder / "run")


def overrides():
    return *SETTINGS, f"hooks=[{__name__}:Gate]"


def result_of(run_dir):
    last = find_checkpoint(run_dir, "The run", CpuGroup())
    tensors = {name: last.read(name).numpy().tobytes() for name in last.manifest["tensors"]}
    assert last.step == STEPS and {name.partition("/")[0] for name in tensors} >= {"weights", "ema", "optimizer"}
    return tensors, logged(run_dir)


def address(host):
    return f"10.200.0.{host + 1}"


def ip(namespace, *commands):
    batch = ["nsenter", f"--target={namespace}", "--net", "ip", "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands), text=True, check=True)


def enter(namespace):
    assert ctypes.CDLL(None).setns(os.open(f"/proc/{namespace}/ns/net", os.O_RDONLY), 0) == 0


@pytest.fixture
def cluster_of(tmp_path):
    if (trial := subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this process may not make network namespaces: {trial.stderr.strip()}")
    with ExitStack() as stack:
        yield partial(Cluster, stack, Stage(tmp_path))


@pytest.mark.slow
def test_a_run_on_two_hosts_loses_no_step_with_the_host_of_rank_0(cluster_of, tmp_path):
    cluster = cluster_of(2)
    cluster.open_gate(2, 4)
    cluster.start(1, 0)
    assert cluster.has(0, cluster.await_gate(2, 4)[0])
    cluster.agents.pop(0).kill()
    cluster.open_gate(1, 0)

    cluster.assert_ends_like_one_process(tmp_path / "unbroken")
    assert [step for step, _, rank, _ in cluster.notes("finished") if rank == 0] == [*range(1, STEPS + 1)]


@pytest.mark.lengthy
def test_a_run_goes_from_four_hosts_to_three_to_two_and_back_to_four(cluster_of, tmp_path):
    cluster = cluster_of(4)
    cluster.open_gate(4, 4)
    cluster.start(3, 2, 1, 0)
    assert cluster.has(0, cluster.await_gate(4, 4)[0])

    cluster.agents[0].kill()
    cluster.open_gate(3, 8)
    assert cluster.has(1, cluster.await_gate(3, 8)[0])

    cluster.set_link(1, "down")  # its torchrun and rank 0 live on, and still see the run folder
    cluster.open_gate(2, 12)
    cluster.await_gate(2, 12)

    cluster.agents[1].kill()  # it hangs on its connection to the endpoint
    cluster.set_link(1, "up")
    cluster.start(0, 1)
    cluster.open_gate(4, 0)

    cluster.assert_ends_like_one_process(tmp_path / "unbroken")
    finished = [(step, size) for step, size, rank, _ in cluster.notes("finished") if rank == 0]
    assert [step for step, _ in finished] == [*range(1, STEPS + 1)]  # only the steps that were cut short are redone
    assert [dict(finished)[step] for step in (3, 7, 11, STEPS)] == [4, 3, 2, 4]
