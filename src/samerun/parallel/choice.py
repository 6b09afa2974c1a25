"""From the layout's dimensions to its code."""

from samerun.errors import InputError
from samerun.parallel.protocol import Context, Strategy
from samerun.parallel.single import Replicated, Single
from samerun.task import Task


def choose_strategy(task: Task, context: Context) -> Strategy:
    # Each is imported only when it is used: some of PyTorch's parallel modules take seconds.
    dims = context.dims
    if dims.deepspeed:
        from samerun.parallel.deepspeed.layout import DeepSpeedStrategy

        return DeepSpeedStrategy(context)
    if dims.pp:
        from samerun.parallel.pipeline.layout import PipelineStrategy

        return PipelineStrategy(task, context)
    if dims.fsdp or dims.tp:
        from samerun.parallel.split import SplitStrategy

        return SplitStrategy(task, context)
    if not (context.exact or dims.ddp or dims.zero):
        return Replicated(context, Single)
    from samerun.parallel.ddp import DataParallel, SummedAfterwards
    from samerun.parallel.exact.replicated import Exact
    from samerun.parallel.zero import Zero

    if context.parallel.static_graph and (task.phases or task.embed) and not (context.exact or context.redoes_passes):
        raise InputError(
            "parallel.static_graph promises that all passes use the same parameters, which is not so with "
            f"{'Task.phases' if task.phases else 'Task.batch_loss'}. Turn it off.",
            "parallel.static_graph",
        )
    summing = Exact if context.exact else SummedAfterwards if context.redoes_passes else DataParallel
    return Replicated(context, (lambda *parts: Zero(summing(*parts), context)) if dims.zero else summing)
