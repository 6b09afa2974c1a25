"""`samerun plan`."""

from samerun.cli import code, options
from samerun.config.files import ConfigSource
from samerun.device.environment import variables


def plan(config: options.ConfigFile, overrides: options.Overrides = None, layout: options.Layout = None) -> None:
    """Show the groups, steps, schedule, stages and memory of a run, without training and without a cluster."""
    source = ConfigSource(config, options.with_layout(overrides, layout))
    settings = source.load()
    with source.locating_errors(), variables({"CUDA_VISIBLE_DEVICES": ""}):  # a login node's GPU may be someone else's
        code.check_references(settings, source)
        from samerun.tensors.meta import planning
        from samerun.tools.plan.text import describe_plan

        with planning():
            print(describe_plan(*code.load_coming_task(settings, source)))
