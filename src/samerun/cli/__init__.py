"""The `samerun` command. Each subcommand has a file, which imports PyTorch only once its settings are valid."""

import gc


def main() -> None:
    # Imports make many objects and no garbage. Collecting among them, now and at exit, is a fifth of a quick answer.
    gc.disable()
    from samerun.cli.app import run

    gc.freeze()
    gc.enable()
    run()
