import hashlib
import logging
import logging.handlers
import shutil

import pytest

import samerun
from samerun.checkpoint.format import Checkpoint, Damaged
from samerun.checkpoint.store import Store
from tests.checkpoint.cases import checkpoint, contents, entries, fit, saved_bits, trainer_in
from tests.runs import logged, on_layout


def flip(path):
    raw = bytearray(path.read_bytes())
    raw[len(raw) * 9 // 10] ^= 1
    path.write_bytes(raw)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def delete(path):
    path.unlink()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fit(run_dir := tmp_path_factory.mktemp("finished"))
    return run_dir


@pytest.fixture
def run_dir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
@pytest.mark.slow
def test_damage_to_any_file_falls_back_and_ends_on_the_same_bits(layout, tmp_path):
    on_layout(layout, lambda: fit(tmp_path / "unbroken"))
    unbroken, cases = tmp_path / "unbroken", {}
    for name in contents(checkpoint(unbroken, 4)):
        for damage in flip, truncate, delete:
            run_dir = shutil.copytree(unbroken, tmp_path / f"{damage.__name__}-{len(cases)}")
            damage(checkpoint(run_dir, 4) / name)
            cases[run_dir] = name, contents(checkpoint(run_dir, 4))
    assert len(cases) == 3 * {"single": 5, "ddp=2": 8}[layout]

    def resume_each():
        logger, handler = logging.getLogger("samerun"), logging.handlers.BufferingHandler(1000)
        logger.addHandler(handler)
        try:
            return [fit(run_dir) for run_dir in cases], [record.getMessage() for record in handler.buffer]
        finally:
            logger.removeHandler(handler)

    (starts, warnings), *others = on_layout(layout, resume_each)

    assert starts == [2] * len(cases)
    assert all(other == (starts, []) for other in others)
    for warning, (run_dir, (name, damaged)) in zip(warnings, cases.items(), strict=True):
        assert f"{checkpoint(run_dir, 4)} is damaged: {name}" in warning
        assert contents(run_dir / "checkpoints/damaged-step-00000004") == damaged
        assert saved_bits(run_dir) == saved_bits(unbroken)
        assert logged(run_dir) == logged(unbroken)


def test_any_flipped_bit_at_the_head_or_tail_of_a_manifest_is_damage(run_dir):
    """The head holds the checksum and the format version, whose flips must not pass for a newer release's work."""
    path = checkpoint(run_dir, 4) / "manifest.json"
    raw = path.read_bytes()
    assert b'"format_version": 3,' in raw[:110]
    with path.open("r+b", buffering=0) as file:
        for place in [*range(110), *range(len(raw) - 4, len(raw))]:
            for mask in 1, 2, 4, 8, 16, 32, 64, 128, 0:
                file.seek(place)
                file.write(bytes([raw[place] ^ mask]))
                if mask:
                    with pytest.raises(Damaged):
                        Checkpoint.open(path.parent)
    assert Checkpoint.open(path.parent).step == 4


def test_a_step_that_is_damaged_twice_is_set_aside_twice_and_retention_keeps_both(run_dir):
    for _ in range(2):
        flip(checkpoint(run_dir, 4) / "weights-00000.safetensors")
        assert fit(run_dir) == 2
    fit(run_dir, duration="5 steps", checkpoint={"keep": 1}, resume={"accept_changes": True})
    assert entries(run_dir) == ["damaged-step-00000004", "damaged-step-00000004.1", "step-00000005"]


def test_no_intact_checkpoint_is_an_error_every_time(run_dir):
    flip(checkpoint(run_dir, 4) / "ema-00000.safetensors")
    delete(checkpoint(run_dir, 2) / "manifest.json")
    before = contents(run_dir)
    for _ in range(2):
        with pytest.raises(samerun.CheckpointError, match=r"(?s)No checkpoint .* is intact.*ema-00000.*manifest"):
            trainer_in(run_dir)
        assert contents(run_dir) == before


@pytest.mark.parametrize("has_checksum", [True, False])
def test_newer_format_is_refused_and_left_alone(run_dir, has_checksum):
    path = checkpoint(run_dir, 4) / "manifest.json"
    body = "\n" + path.read_text().partition("\n")[2].replace('"format_version": 3', '"format_version": 99')
    seal = f'"checksum": "{hashlib.sha256(body.encode()).hexdigest()}",' if has_checksum else ""
    path.write_text("{" + seal + body)
    before = contents(run_dir)
    with pytest.raises(samerun.CheckpointError, match=r"format version 99.*Upgrade samerun"):
        trainer_in(run_dir)
    assert contents(run_dir) == before


def test_resume_path_falls_back_without_touching_the_source(run_dir, tmp_path):
    flip(checkpoint(run_dir, 4) / "optimizer-00000.safetensors")
    before = contents(run_dir)
    assert fit(tmp_path / "new", resume={"path": run_dir}) == 2
    with pytest.raises(samerun.CheckpointError, match="optimizer-00000"):
        trainer_in(tmp_path / "other", resume={"path": checkpoint(run_dir, 4)})
    assert contents(run_dir) == before


@pytest.mark.parametrize("pattern", ["manifest.json", "*"])
@pytest.mark.parametrize("has_marker", [False, True])
def test_only_checkpoint_that_has_lost_its_manifest_is_neither_deleted_nor_a_new_run(pattern, has_marker, tmp_path):
    fit(tmp_path, stop_after="2 steps")
    for path in checkpoint(tmp_path, 2).glob(pattern):
        path.unlink()
    if has_marker:
        (tmp_path / "checkpoints/.partial-00000002").mkdir()
    before = contents(tmp_path)
    with pytest.raises(samerun.CheckpointError, match=r"manifest\.json is missing"):
        fit(tmp_path)
    Store(tmp_path).sweep()
    assert contents(tmp_path) == before
    assert checkpoint(tmp_path, 2).is_dir()
