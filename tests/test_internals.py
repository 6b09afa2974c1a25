"""Each private name of PyTorch still does what samerun uses it for.

update/test_fused_adam.py has `fused_adam` and `has_step_hooks`, gpu/test_kernels.py the attention kernels, and
methods/ the spectral norms, the function modes and what fsdp/internals.py has. data/test_streams.py has what is
needed for `datasets`, and draws/test_operators.py what the dispatch mode uses.
"""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from samerun.distributed.world import World
from samerun.internals import core
from tests.ranks import on_ranks


def test_workers_can_be_stopped_early():
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    (worker,) = batches._workers
    core.stop_workers(batches)
    assert not worker.is_alive()


def test_a_dtensor_tells_where_its_part_starts():
    def offset():
        World.join(60)
        return core.offset_of(distribute_tensor(torch.ones(2, 5), init_device_mesh("cpu", (2,)), [Shard(1)]))

    assert on_ranks(2, offset) == [(0, 0), (0, 3)]


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert core.has_saved_tensor_hooks()
    assert not core.has_saved_tensor_hooks()


def test_a_backward_pass_tells_whether_it_is_the_last():
    leaf, answers = torch.ones((), requires_grad=True), []
    leaf.register_hook(lambda _: answers.append(core.is_last_backward()))
    total = leaf * 2
    total.backward(retain_graph=True)
    total.backward()
    assert answers == [False, True]


def test_a_backward_pass_is_seen():
    leaf, answers = torch.ones((), requires_grad=True), [core.is_backward()]
    leaf.register_hook(lambda _: answers.append(core.is_backward()))
    leaf.backward()
    assert answers == [False, True]


def test_a_profiler_is_seen():
    with torch.profiler.profile():
        assert core.is_profiling()
    assert not core.is_profiling()


def test_a_view_leads_to_its_base():
    base = torch.ones(2, 3)
    assert core.base_of(base.T[0]) is core.base_of(base) is base


def test_a_parameters_slot_takes_any_object():
    module = nn.Linear(1, 1)
    core.parameter_slots(module)["weight"] = "stand-in"
    assert module.weight == "stand-in"


def test_a_tree_is_mapped_by_type():
    assert core.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_saved_tensors_may_be_hooked_only_where_nothing_else_does_or_forbids_it():
    assert core.may_hook_saved_tensors()
    with torch.autograd.graph.save_on_cpu():
        assert not core.may_hook_saved_tensors()
    with torch.autograd.graph.disable_saved_tensors_hooks("as torch.func does"):
        assert not core.may_hook_saved_tensors()


def test_a_change_in_place_is_counted():
    tensor = torch.ones(2)
    before = core.version_of(tensor.detach())
    assert core.version_of(tensor.add_(1).detach()) == before + 1


def test_buffers_outside_the_state_dict_are_named():
    module = nn.BatchNorm1d(2)
    module.register_buffer("table", torch.ones(2), persistent=False)
    assert core.unsaved_buffers(module) == {"table"}


def test_a_buffers_slot_is_there_while_it_is_none():
    assert core.buffer_slots(nn.BatchNorm1d(2, track_running_stats=False))["running_mean"] is None


def test_a_tensors_gradient_hooks_are_found():
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(abs), leaf.register_post_accumulate_grad_hook(print)
    assert core.gradient_hooks(leaf) == ([abs], [print])


def test_other_data_is_another_storage():
    tensor = torch.ones(2)
    before, kept = core.storage_id(tensor), tensor.add_(1).data
    assert core.storage_id(tensor) == before
    tensor.data = kept + 1
    assert core.storage_id(tensor) != before


def test_nodes_are_counted_and_a_callback_ends_the_backward_pass():
    leaf, events, before = torch.ones((), requires_grad=True), [], core.graph_nodes_so_far()
    total = leaf * 2
    assert core.graph_nodes_so_far() == before + 1
    total.register_hook(lambda _: core.after_backward(lambda: events.append(leaf.grad.item())))
    total.backward()
    assert events == [2]


def test_a_transform_is_seen_and_can_be_left():
    answers = []

    def function(x):
        with core.outside_transforms():
            answers.append(core.is_transformed())
        answers.append(core.is_transformed())
        return x

    torch.func.grad(function)(torch.ones(()))
    assert answers == [False, True]


def test_a_groups_collectives_are_counted():
    def count():
        World.join(60)
        before = core.collectives_so_far(torch.distributed.group.WORLD)
        torch.distributed.all_reduce(torch.ones(1))
        return core.collectives_so_far(torch.distributed.group.WORLD) - before

    assert on_ranks(2, count) == [1, 1]


def test_dynamo_can_be_imported_before_a_fork():
    core.import_dynamo()
    assert "torch._dynamo" in sys.modules


def test_both_ways_to_compile_a_module_are_seen():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert [core.is_compiled(module) for module in modules] == [False, True, True]
    assert [core.is_compile_wrapper(module) for module in modules] == [False, False, True]


def test_a_modules_hooks_are_counted():
    module = nn.Linear(1, 1)
    module.register_forward_hook(print)
    module.register_full_backward_hook(print)
    assert core.hook_count(module) == 2


def test_a_tensor_subclass_can_count_as_a_parameter():
    class Subclass(core.CountsAsParameter, torch.Tensor):
        pass

    assert isinstance(torch.ones(1).as_subclass(Subclass), nn.Parameter)
