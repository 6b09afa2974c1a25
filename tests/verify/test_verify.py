import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.ranks import CONTEXT
from tests.toys import batchnorm_model

SUBJECTS = Path(__file__).with_name("subjects.py")
DDP = "--layout=ddp=2", "--steps=4"
CONFIG = """\
duration: 100 steps
batch: {size: 12, micro: 3}
optimizer: {lr: 0.01, weight_decay: 0.1}
schedule: {name: cosine, warmup: 2 steps}
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return " ".join(self.out.split())

    def row(self, label, table=0):
        line = [line for line in self.out.splitlines() if line.startswith(f"{label}  ")][table]
        return re.split(r"\s{2,}", line)[1:]

    def verdicts(self, layout, table=0):
        return [cell.split()[0].rstrip(",") for cell in self.row(layout, table)]


def command(arguments, folder, hash_seed):
    from samerun.cli import main

    os.chdir(folder)
    os.environ |= {"TMPDIR": str(folder / "tmp"), "PYTHONHASHSEED": hash_seed}
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["samerun", *arguments]
    main()


@pytest.fixture
def verify(tmp_path):
    def run(task, *arguments, hash_seed="0"):
        (tmp_path / "tmp").mkdir(exist_ok=True)
        (tmp_path / "run.yaml").write_text(f"{CONFIG}task: {SUBJECTS}:{task}\n")
        process = CONTEXT.Process(target=command, args=(["verify", "run.yaml", *arguments], tmp_path, hash_seed))
        process.start()
        process.join(240)
        process.kill()
        outcome = Outcome(process.exitcode, (tmp_path / "out").read_text(), (tmp_path / "err").read_text())
        print(outcome.out, outcome.err)
        return outcome

    return run


@pytest.mark.slow
def test_sound_task_passes_and_no_run_folder_is_touched(verify, tmp_path):
    existing = tmp_path / "runs" / "run" / "checkpoints" / "step-00000003"
    existing.mkdir(parents=True)
    before = set((tmp_path / "runs").rglob("*"))
    outcome = verify("randomness", "ema.decay=0.9", "clip.value=1", "--layout", "single", "--layout", "zero=3")
    assert outcome.code == 0
    assert outcome.verdicts("single") == outcome.verdicts("zero=3") == ["ok"] * 5
    assert "Steps 1 to 6 of 100, in fp64. Evaluation on the first 25 of 40 samples" in outcome.text
    assert float(outcome.row("opposite order")[0]) > 0
    assert all(float(cell) < 1e-10 for cell in outcome.row("tolerance")[:4])
    assert set((tmp_path / "runs").rglob("*")) == before
    assert not list((tmp_path / "tmp").glob("samerun*"))


@pytest.mark.parametrize("dtype", [pytest.param("float64", marks=pytest.mark.lengthy), "float32"])
@pytest.mark.slow
def test_rounding_that_adam_amplifies_is_no_fault(verify, dtype):
    softmax = f"task_args.float32_softmax={str(dtype == 'float32').lower()}"
    outcome = verify("attention", softmax, "--layout", "ddp=2")
    assert outcome.code == 0
    assert "in fp64" in outcome.text and f"floor for {dtype}" in outcome.text
    assert "is that of key.bias" in outcome.text


@pytest.mark.slow
def test_exact_run_has_no_tolerance(verify):
    outcome = verify("randomness", "exact=true", "--layout", "ddp=2", "--steps", "2")
    assert outcome.code == 0
    assert outcome.row("tolerance") == ["same bits"] * 5
    assert outcome.row("ddp=2") == ["ok 0"] * 4 + ["ok, same bits"]


@pytest.mark.slow
def test_batchnorm_statistics_are_held_to_one_process(verify):
    outcome = verify("batchnorm", "ema.decay=0.9", "--layout", "ddp=2")
    assert outcome.code == 0
    assert outcome.verdicts("ddp=2") == ["ok"] * 5
    assert all(float(cell) < 1e-9 for cell in outcome.row("tolerance")[:4])


@pytest.mark.slow
def test_sync_batchnorm_is_an_exception(verify):
    outcome = verify("batchnorm", "parallel.sync_batchnorm=true", "--layout", "ddp=2", "--steps", "2")
    assert outcome.code == 0
    assert outcome.verdicts("ddp=2") == ["exception*"] * 4 + ["ok"]


@pytest.mark.slow
def test_task_that_fails_in_fp64_runs_in_its_own_precision(verify):
    outcome = verify("float32_only", "--layout", "ddp=2")
    assert outcome.code == 0
    assert "fails in fp64, so it is not checked in that: RuntimeError" in outcome.text
    assert "of 100, in fp32" in outcome.text
    assert "at most 25 samples" in outcome.text


@pytest.mark.slow
def test_refusal_of_fp64_falls_back_to_fp32(verify):
    outcome = verify("doubles_gradient", f"hooks={SUBJECTS}:RefusesFp64", "precision=bf16", "--layout", "ddp=2")
    assert outcome.code == 1
    assert outcome.row("ddp=2") == ["fp64 is refused"] and "floor for float32" in outcome.text
    assert outcome.verdicts("ddp=2", table=1) == ["ok", "ok", "FAULT", "ok", "ok"]


TINY_STEPS = "optimizer.lr=1.0e-6", "schedule.warmup=90 steps"


@pytest.mark.parametrize("task", ["no_grad_first", "deep_and_no_grad_first"])
@pytest.mark.lengthy
def test_gradients_that_are_lost_only_in_bf16_are_found_though_no_weight_shows_them(verify, task):
    arguments = "precision=bf16", *TINY_STEPS, "--layout", "fsdp=2", "--steps", "2"
    assert verify(task, *arguments).code == 0
    outcome = verify(task, f"hooks={SUBJECTS}:LosesGradientsInBf16", *arguments)
    assert outcome.code == 1
    assert "FAULT" not in outcome.verdicts("fsdp=2") and outcome.verdicts("fsdp=2", table=1)[2] == "FAULT"
    assert re.search(r"in bf16. First difference: at step 1, the gradient of blocks\S+ is (missing|off)", outcome.text)
    assert "particular to bf16" in outcome.text


@pytest.mark.parametrize("task", ["with_teacher", pytest.param("float32_with_teacher", marks=pytest.mark.lengthy)])
@pytest.mark.slow
def test_teacher_that_never_moves_is_found_however_little_it_should(verify, task):
    outcome = verify(task, f"hooks={SUBJECTS}:Follows", *TINY_STEPS, "precision=bf16", "--layout", "fsdp=2")
    assert outcome.code == 1
    assert re.search(r"teacher\.weight has never changed", outcome.text) and "in place" in outcome.text


@pytest.mark.slow
def test_change_that_is_off_by_a_tenth_is_found_beside_float32_parts(verify):
    outcome = verify("attention", "task_args.float32_softmax=true", f"hooks={SUBJECTS}:Overshoots", *TINY_STEPS, *DDP)
    assert outcome.code == 1
    assert "at step 2, embedding.weight differs" in outcome.text


@pytest.mark.parametrize(
    ("task", "settings", "title"),
    [
        ("randomness", ["precision=bf16", "--layout=tp=2"], "in bf16."),
        ("attention", ["precision=fp16"], "in fp16."),
        ("attention", ["parallel.param_dtype=bf16"], "in fp32 with parallel.param_dtype bf16."),
        ("batchnorm", ["parallel.reduce_dtype=bf16"], "in fp32 with parallel.reduce_dtype bf16."),
    ],
)
@pytest.mark.lengthy
def test_sound_run_passes_in_its_own_types(verify, task, settings, title):
    outcome = verify(task, *settings, "--layout=fsdp=2", "--steps=4")
    assert outcome.code == 0
    assert title in outcome.text and outcome.verdicts("fsdp=2", table=1)[:3] == ["ok"] * 3


@pytest.mark.slow
def test_model_that_param_dtype_breaks_fails(verify):
    outcome = verify("large_inputs", "parallel.param_dtype=bf16", "--layout=fsdp=2", "--steps=2")
    assert outcome.code == 1
    assert "too sensitive" in outcome.text


@pytest.mark.slow
def test_kernels_that_are_not_deterministic_are_held_to_the_tolerance(verify):
    outcome = verify("jitters", *DDP)
    assert outcome.code == 0
    assert outcome.row("ddp=2")[-1] == "ok" and "deterministic kernels alone" in outcome.text


def test_reading_the_rank_is_found(verify):
    outcome = verify("reads_rank", "--layout", "ddp=2", "--steps", "2")
    assert outcome.code == 1
    assert "at step 1, the loss total of micro-batch 2" in outcome.text
    assert "First tensor: the gradient of first.weight" in outcome.text
    assert "reads the rank" in outcome.text and "micro-batches of rank 1" in outcome.text


def test_unseeded_generator_is_found_before_any_tolerance_is_measured(verify):
    outcome = verify("unseeded", "--layout", "ddp=2")
    assert outcome.code == 1
    assert "at step 1, the data of micro-batch 0" in outcome.text
    assert "an unseeded generator" in outcome.text and "in the dataset" in outcome.text
    assert "tolerance" not in outcome.text


@pytest.mark.slow
def test_dependence_on_string_hashes_is_found(verify):
    outcome = verify("hashes", "--layout", "single", hash_seed="random")
    assert outcome.code == 1
    assert "hash()" in outcome.text


@pytest.mark.slow
def test_count_of_calls_is_named_and_does_not_widen_the_tolerance_but_resumes(verify):
    outcome = verify("counts_calls", "--layout", "ddp=2")
    assert outcome.code == 1
    assert outcome.verdicts("ddp=2") == ["FAULT"] * 4 + ["ok"]
    assert "depends on those before it" in outcome.text


@pytest.mark.slow
def test_resume_is_held_to_the_last_bit_in_a_fresh_process(verify):
    outcome = verify("batchnorm", f"hooks={SUBJECTS}:Shrinks", "--layout", "single")
    assert outcome.code == 1
    assert outcome.verdicts("single") == ["ok"] * 4 + ["FAULT"]
    assert "at step 4, 0.weight differs" in outcome.text and "state which no checkpoint holds" in outcome.text


@pytest.mark.slow
def test_gradient_that_doubles_under_adamw_is_found(verify):
    outcome = verify("doubles_gradient", "--layout", "ddp=2")
    assert outcome.code == 1
    assert "at step 1, the gradient of first.weight" in outcome.text
    assert "2 times that of one process" in outcome.text


@pytest.mark.slow
def test_error_on_a_layout_is_a_fault_with_its_traceback(verify):
    outcome = verify("raises_on_ranks", "--layout", "ddp=2", "--steps", "2")
    assert outcome.code == 1
    assert "ZeroDivisionError" in outcome.out


def test_run_that_never_updates_does_not_pass(verify):
    outcome = verify("not_finite", "--layout", "single")
    assert outcome.code == 1
    assert "All 6 updates were skipped" in outcome.err


def test_init_path_is_loaded(verify, tmp_path):
    weights = batchnorm_model().state_dict()
    save_file(weights | {"0.weight": torch.full((7, 5), torch.nan)}, tmp_path / "start.safetensors")
    outcome = verify("batchnorm", "init.path=start.safetensors", "--layout", "single")
    assert "All 6 updates were skipped" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layout", "dpp=2"], "dpp is no factor"),
        (["exact=true", "--layout", "single", "--layout", "tp=2"], "exact is true, but tp=2 sums"),
        (["--layout", "single", "--steps", "1"], "--steps"),
        (["task_args.width=3", "--layout", "single"], "task_args.width is no argument"),
        (["parallel.sync_batchnorm=true", "--layout", "ddp=3", "--steps", "2"], "equally many micro-batches"),
    ],
)
def test_bad_input_and_refused_layouts_exit_with_2(verify, arguments, message):
    outcome = verify("batchnorm", *arguments)
    assert outcome.code == 2
    assert message in outcome.err and "Traceback" not in outcome.err


@pytest.mark.lengthy
def test_another_micro_batch_size_passes_only_with_draws_by_sample(verify):
    outcome = verify("randomness", "precision=fp64", "--micro=4", "--steps=2")
    assert outcome.code == 1
    assert "batch.micro 4 does not give the run of 3" in outcome.text
    assert "set randomness: sample" in outcome.text
    outcome = verify("randomness", "precision=bf16", "batch.micro=auto", "--layout=fsdp=2", "--steps=2")
    assert outcome.code == 0
    assert outcome.verdicts("micro=1", table=1) == ["ok"] * 4 + ["-"]
    assert "does not divide batch.size 12" in verify("randomness", "--micro=5").err
