"""The parts that take another way on a GPU, each against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from samerun import Config
from samerun.device.kernels import KernelFlags
from samerun.device.memory import Staging
from samerun.model.ema import Ema
from samerun.tensors.shards import Shard
from tests.gpu import DEVICE


def test_ema_takes_one_kernel_for_all_tensors_and_can_skip():
    torch.manual_seed(0)
    tensors = {str(size): torch.randn(size, 3, device=DEVICE) for size in range(40)}
    source = SimpleNamespace(shards=lambda: shards(tensors), reshaped=(), catalog=SimpleNamespace(frozen=()))
    ema = Ema(Config(duration="1 step", batch={"size": 1}, ema={"decay": 0.75}).ema, source)
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    for skipped in False, True, False:
        tensors |= {name: torch.randn_like(tensor) for name, tensor in tensors.items()}
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            ema.update(1, torch.tensor(skipped, device=DEVICE))
        assert [event.name for event in trace.events() if event.cpu_parent is None].count("aten::_fused_sgd_") == 1
        assert sum(event.cpu_parent is None for event in trace.events()) < 10
        tensors["5"] = tensors["5"].T.contiguous().T  # a buffer may come back with other strides
        expected = expected if skipped else {name: 0.75 * expected[name] + 0.25 * tensors[name] for name in tensors}
    assert_close({name: shard.local for name, shard in ema.shards.items()}, expected)


def shards(tensors):
    return {name: Shard.whole(tensor) for name, tensor in tensors.items()}


def test_copies_to_the_host_pass_through_two_buffers():
    torch.manual_seed(0)
    kinds = torch.randn(100, 7), torch.randn(9, 30).T, torch.tensor(3), torch.randn(51).bfloat16(), torch.rand(5) > 0.5
    tensors, staging, buffers = [tensor.to(DEVICE) for tensor in (*kinds, torch.randn(40) * 1j)], Staging(256), set()
    copies = []
    for tensor in tensors:
        copies.append(staging.copy(tensor))
        buffers |= {slot for slot, _, _ in staging._pending}
    staging.finish()
    assert_close(copies, [tensor.cpu() for tensor in tensors], atol=0, rtol=0)
    assert [len(slot) for slot in buffers] == [256, 256]
    assert not any(copy.is_pinned() for copy in copies)


def flags():
    backends = torch.backends
    precisions = [part.fp32_precision for part in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]
    return *precisions, backends.cudnn.benchmark, torch.utils.deterministic.fill_uninitialized_memory


def kernel_flags(deterministic=False, tf32=None):
    return KernelFlags(deterministic, exact=False, tf32=tf32, autotunes=True)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_set_for_products_and_convolutions_and_put_back(tf32):
    before, matrix = flags(), torch.full((256, 256), 1 + 2**-14, device=DEVICE)
    with kernel_flags(tf32=tf32).applied():
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == tf32
        assert ((matrix @ matrix)[0, 0] == 256) == (tf32 and DEVICE == "cuda")
    assert flags() == before
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("highest", True)


def test_cudnn_autotunes_unless_deterministic_or_the_shapes_keep_changing():
    before, changing = flags(), kernel_flags()
    with kernel_flags(deterministic=True).applied():
        assert flags()[3:] == (False, False)
    tunes = []
    for length in [1, 2] * 10 + list(range(3, 10)):
        changing.note_batch({"images": torch.zeros(length)})
        with changing.applied():
            tunes.append(torch.backends.cudnn.benchmark)
    assert tunes == [True] * 26 + [False]
    assert flags() == before
