"""Private names of PyTorch are only in internals/, and each still does what samerun uses it for."""

import ast
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, get_worker_info

from samerun.distributed.world import World
from samerun.internals import compat, core, dispatcher, fake_tensors, pipelining
from tests.commands import ROOT
from tests.ranks import on_ranks

SOURCE = ROOT / "src/samerun"
NOT_PYTORCHS = {
    "Python": "_asdict _exit _fields _getframe _make _replace",
    "samerun's hooks": "_last_step _release",
    "DeepSpeed": "_get_fp32_grad_state_partition _get_fp32_opt_state_partition _hp_mapping _index_in_param_group "
    "_reassign_or_swap_out_partitioned_parameters",
    "peft": "_active_adapter",
    "torchmetrics": "_enable_compute_groups _groups_checked _reductions _to_sync",
    "Transformers": "_apply_gate _attn_implementation _get_dtype_plan _keys_to_ignore_on_save _no_split_modules "
    "_dequantize_one _experts_implementation _from_config _keys_to_ignore_on_load_unexpected",
}
"""The names with an underscore that one module may use on the objects of another."""


def is_private(name):
    return bool(re.fullmatch(r"_\w+(?<!__)", name)) and not name.startswith("_foreach_")


def private_uses(source):
    """Each import, attribute, and look-up by name of something private that is not the module's own."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    of_self = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")]
    own |= {node.attr for node in of_self if isinstance(node.ctx, ast.Store)}
    pytorchs = {*dir(nn.Module()), *dir(torch.Tensor), *vars(torch)}
    allowed = (own - pytorchs) | {name for names in NOT_PYTORCHS.values() for name in names.split()}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [[*filter(None, [getattr(node, "module", None)]), alias.name] for alias in node.names]
            names = [name for path in paths if path[0].startswith("torch") for name in ".".join(path).split(".")]
        elif isinstance(node, ast.Attribute) and node not in of_self:
            names = {node.attr} - allowed
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = {name.value for name in node.args[1:2] if isinstance(name, ast.Constant)} - allowed
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = {node.value} & pytorchs
        else:
            continue
        yield from ((node.lineno, name) for name in names if is_private(name))


def test_no_private_name_is_used_outside_internals():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "internals"]
    assert not [f"{path}:{line}: {name}" for path in paths for line, name in private_uses(path.read_text())]


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.optimizer import _global_optimizer_pre_hooks",
        "torch._C",
        "self.operator._schema",
        "self._buffers = module._buffers",
        "getattr(module, '_orig_mod', None)",
        "vars(module)['_forward_hooks']",
    ],
)
def test_each_way_to_use_a_private_name_is_found(source):
    assert len(list(private_uses(source))) == 1


@pytest.mark.parametrize("module", ["core", "dispatcher", "fake_tensors", "inductor", "pipelining"])
def test_each_name_has_its_reason_and_a_test(module):
    body, tests = ast.parse((SOURCE / f"internals/{module}.py").read_text()).body, Path(__file__).read_text()
    statements = [inner for node in body for inner in (node.body if isinstance(node, ast.With) else [node])]
    for node, following in zip(statements, [*statements[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, has_reason = node.name, ast.get_docstring(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name, has_reason = re.match(r"\w+", ast.unparse(node))[0], isinstance(following, ast.Expr)
        else:
            continue
        assert name.startswith("_") or (has_reason and re.search(rf"\b{module}\.{name}\b", tests)), name


def test_workers_can_be_stopped_early():
    batches = iter(DataLoader(range(100), num_workers=1))
    (worker,) = batches._workers
    core.stop_workers(batches)
    assert not worker.is_alive()


def test_a_dtensor_tells_where_its_part_starts():
    def offset():
        World.join(60)
        return core.offset_of(distribute_tensor(torch.ones(2, 5), init_device_mesh("cpu", (2,)), [Shard(1)]))

    assert on_ranks(2, offset) == [(0, 0), (0, 3)]


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert core.saved_tensor_hook() is abs
    assert core.saved_tensor_hook() is None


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


def test_a_worker_can_pass_for_the_main_process():
    def collate(_samples):
        before = get_worker_info()
        core.pass_for_the_main_process()
        return before is None, get_worker_info() is None

    assert [*DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")] == [(False, True)]


def test_a_shuffled_stream_of_datasets_is_seen():
    from datasets import Dataset

    stream = Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    assert "BufferShuffledExamplesIterable" in core.stages_of_datasets(stream.shuffle(seed=0).map(dict))
    assert "BufferShuffledExamplesIterable" not in core.stages_of_datasets(stream.map(dict))


def test_a_dispatch_mode_sees_operators_and_what_they_write_to():
    written = []

    class Mode(core.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.append({argument.name: argument.is_write for argument in core.arguments_of(func)})
            return func(*args, **kwargs or {})

    tensor = torch.ones(1)
    with Mode():
        tensor.mul_(tensor)
    assert written == [{"self": True, "other": False}]


def test_triton_can_be_asked_for():
    assert core.has_triton() in (False, True)


def test_the_cpus_attention_gives_its_log_sums_and_takes_them_back():
    operands = [tensor.requires_grad_() for tensor in torch.randn(3, 1, 2, 5, 4, dtype=torch.float64).unbind()]
    expected = functional.scaled_dot_product_attention(*operands, is_causal=False)
    output, log_sums = core.cpu_attention(*operands)
    gradients = core.cpu_attention_backward(torch.ones_like(output), *operands, output, log_sums, 0.0, False)
    torch.testing.assert_close((output, log_sums), (expected, (operands[0] @ operands[1].mT / 2).logsumexp(-1)))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), operands))


def test_the_losses_look_up_their_c_functions_at_each_call(monkeypatch):
    scores, target = torch.ones(1, 2), torch.tensor([0])
    for name, loss in ("cross_entropy_loss", functional.cross_entropy), ("nll_loss_nd", functional.nll_loss):
        monkeypatch.setattr(core.loss_functions, name, lambda *args: args[2:5])
        assert loss(scores, target) == (None, 1, -100)


def test_a_subclass_can_give_plain_tensors_and_stay_out_of_graphs():
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.sin:
                traced.append(torch.compiler.is_compiling())
            with core.without_subclasses():
                return func(*args, **kwargs or {})

    traced = []
    core.keep_from_compiler(Subclass)
    result = torch.compile(lambda x: torch.sin(x), backend="eager")(torch.ones(1).as_subclass(Subclass))
    assert (type(result), traced) == (torch.Tensor, [False])


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_compiler_tells_whether_it_may_break_the_graph(fullgraph):
    may_break = torch.compiler.assume_constant_result(lambda: core.may_break_graph())
    compiled = torch.compile(lambda x: x * may_break(), backend="eager", fullgraph=fullgraph)
    torch.compiler.reset()
    assert compiled(torch.ones(())) == (not fullgraph)


def test_attention_is_initialised_by_one_of_the_reset_methods():
    assert [hasattr(nn.MultiheadAttention, name) for name in core.RESET_METHODS] == [False, True]


def test_a_hook_on_every_optimizer_is_seen():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    for register in register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        with register(print):
            assert core.has_step_hooks()
        assert not core.has_step_hooks()


def test_the_fused_kernel_takes_adamws_step():
    ours, theirs = torch.ones(3), torch.ones(3)
    theirs.grad = torch.tensor([1.0, -2.0, 3.0])
    optimizer = torch.optim.AdamW([theirs], fused=True)
    states = [[torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())]]
    core.fused_adam(optimizer.param_groups[0] | {"params": [ours]}, [theirs.grad], states, None, torch.zeros(()))
    optimizer.step()
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norms_tensors_are_found(normalise):
    modules = normalise(nn.Linear(2, 3)).modules()
    ((*tensors, dim),) = [found for module in modules for found in core.spectral_norms_of(module)]
    assert ([tensor.shape for tensor in tensors], dim) == ([(3, 2), (3,), (2,)], 0)


@pytest.mark.parametrize(("is_static", "expected"), [(True, 3), (False, 2)])
def test_the_compiler_can_be_held_to_exact_shapes(is_static, expected):
    tags = []

    def backend(graph, _inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for size in 2, 3, 4:
        with core.compiler_settings(8, is_static, "tag"):
            compiled(torch.ones(size))
    assert tags == ["tag"] * expected


def test_compiled_code_can_be_kept_from_donating_its_buffers():
    leaf = torch.ones(2, requires_grad=True)
    output = core.without_donated_buffers(torch.compile(lambda x: x.sin().sin(), backend="aot_eager"), leaf)
    assert output.grad_fn._forward_cls.metadata.bw_donated_idxs == []


def test_a_function_mode_can_be_left_and_sees_what_makes_tensors():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(core.makes_tensors(func))
            return func(*args, **kwargs or {})

    with Mode():
        tensor = torch.ones(1).sin()
        with core.without_function_mode((Mode,)):
            tensor.cos()
    assert seen == [True, False]


def test_a_shallow_copys_children_can_be_replaced():
    shared = nn.Linear(1, 1)
    clone = core.shallow_copy(original := nn.Sequential(shared, shared))
    assert core.child_slots(clone) == {"0": shared, "1": shared}
    core.child_slots(clone)["1"] = nn.Identity()
    assert [type(clone[1]), type(original[1])] == [nn.Identity, nn.Linear]


def aten():
    """It cannot be pickled with a function for the ranks."""
    return torch.ops.aten


def test_an_operator_can_be_intercepted_and_passed_on():
    def run():  # in a process of its own, as an operator can have only one interceptor
        seen = []
        samplers = [getattr(aten(), name).default for name in dispatcher.PRIVATE_SAMPLERS.split()]

        def intercept(_operator, arguments):
            seen.append([*arguments])
            return NotImplemented

        library = dispatcher.register_interceptors(dict.fromkeys([*samplers, aten().random_.to], intercept))
        torch.distributions.Gamma(1.0, 1.0).sample(), torch.distributions.Beta(1.0, 1.0).sample()
        torch.manual_seed(0)
        number = dispatcher.random_integer(1000)
        del library
        return seen, number

    torch.manual_seed(0)
    assert on_ranks(1, run) == [([["self"], ["self"]], torch.randint(1000, ()))]


def test_dtensors_rule_for_an_operator_can_be_replaced_and_its_result_awaited():
    def run():
        World.join(60)
        tensor = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        with dispatcher.handling_dtensor_operators({aten().cos.default: lambda _, args, __: args[0] + 5}):
            replaced = tensor.cos()
        settled = pipelining.settled(tensor.cos().redistribute(placements=[Replicate()], async_op=True).to_local())
        return replaced.full_tensor().tolist(), settled.tolist(), type(settled)

    assert on_ranks(2, run) == [([5, 5], [1, 1], torch.Tensor)] * 2


def test_fsdp_can_forget_a_pass_that_failed():
    def run():
        World.join(60, needs_group=True)
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        for module in *model, model:
            fully_shard(module)
        with suppress(ZeroDivisionError), model[1].register_forward_hook(lambda *_: 1 / 0, prepend=True):
            model(torch.ones(1))
        compat.forget_failed_pass(model)
        is_sharded = isinstance(model[1].weight, DTensor)
        model(torch.ones(1)).backward()
        return is_sharded, model[1].bias.grad.full_tensor().item()

    assert on_ranks(1, run) == [(True, 1)]


def test_a_schedule_gives_its_order_of_passes():
    orders = pipelining.order_of_passes("1f1b", 2, 1, 2)
    assert ["".join(f"{kind}{stage}" for kind, stage in order) for order in orders] == ["F0F0B0B0", "F1B1F1B1"]


def test_a_backward_pass_can_leave_the_weights_for_later():
    layer, source = nn.Linear(1, 1), torch.full((1, 1), 3.0, requires_grad=True)
    backward_to_weights = pipelining.backward_to_input(layer(source).sum(), source)
    assert (source.grad, layer.weight.grad) == (layer.weight, None)
    backward_to_weights()
    assert layer.weight.grad == 3


def test_inductor_can_be_kept_from_rewriting_random_operators():
    from samerun.internals import inductor

    torch.compile(abs, options=inductor.inductor_options())  # which checks their names
    assert torch.ops.aten.rand_like.default not in inductor.decomposition.decompositions


def test_fake_tensors_hold_no_values_but_a_model_can_be_built_of_them():
    with fake_tensors.FakeTensorMode(), fake_tensors.building_on_fakes():
        layer = nn.Linear(2, 2).to(torch.float64)
        nn.init.trunc_normal_(layer.weight)
        with pytest.raises(fake_tensors.NEEDS_VALUES):
            layer.bias.sum().item()
        with fake_tensors.GroupedProducts():
            offsets = torch.ones(3, dtype=torch.int32)
            assert functional.grouped_mm(torch.ones(5, 8), torch.ones(3, 8, 16), offs=offsets).shape == (5, 16)
    assert [core.holds_values(tensor) for tensor in (layer.weight, torch.ones(1))] == [False, True]


def test_one_process_can_stand_for_a_rank_of_many():
    def run():
        torch.distributed.init_process_group("fake", store=fake_tensors.FakeStore(), rank=3, world_size=8)
        torch.distributed.all_reduce(torch.ones(1))
        return torch.distributed.get_world_size()

    assert on_ranks(1, run) == [8]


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
    assert core.tree_leaves({"a": [1, (2.0,)]}) == [1, 2.0]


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


def test_nodes_are_counted():
    leaf, before = torch.ones((), requires_grad=True), core.graph_nodes_so_far()
    leaf.sin().sin()
    assert core.graph_nodes_so_far() == before + 2


def test_a_reentrant_checkpoint_is_told_from_no_grad():
    answers = [core.is_inside_function()]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            answers.append(core.is_inside_function())
    leaf = torch.ones((), requires_grad=True)
    checkpoint(lambda x: answers.append(core.is_inside_function()) or x * 2, leaf, use_reentrant=True)
    assert answers == [False, False, False, True]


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


def test_all_process_groups_are_listed_and_aborted():
    def run():
        World.join(60)
        is_listed = torch.distributed.new_group([0, 1]) in core.process_groups()
        torch.distributed.barrier()
        core.abort_process_groups()
        return is_listed, core.process_groups()

    assert on_ranks(2, run) == [(True, [])] * 2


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
    core.forward_hook_slots(module).clear()
    assert core.hook_count(module) == 1


def test_a_tensor_subclass_can_count_as_a_parameter():
    class Subclass(core.CountsAsParameter, torch.Tensor):
        pass

    assert isinstance(torch.ones(1).as_subclass(Subclass), nn.Parameter)


def test_function_modes_are_listed_outermost_first():
    class Mode(TorchFunctionMode):
        pass

    with Mode() as outer, Mode() as inner:
        assert core.function_modes()[-2:] == [outer, inner]


def test_grouped_mm_is_the_operator_of_the_public_function():
    class Mode(core.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket)
            return func(*args, **kwargs or {})

    seen, matrices = [], torch.ones(2, 8, 8)
    with Mode():
        functional.grouped_mm(matrices, matrices)
    assert core.grouped_mm in seen
