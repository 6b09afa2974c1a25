"""`samerun plan`."""

import os

from samerun.cli import code, options
from samerun.config.files import Source


def plan(config: options.ConfigFile, overrides: options.Overrides = None, layout: options.Layout = None) -> None:
    """Show the groups, steps, schedule, stages and memory of a run, without training and without a cluster."""
    source = Source(config, options.with_layout(overrides, layout))
    settings = source.load()
    with source.locating_errors():
        code.check_references(settings, source)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a login node's GPU may be someone else's
        from samerun.plan.text import describe_plan

        print(describe_plan(*code.load_task(settings, source)))
