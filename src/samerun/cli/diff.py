"""`samerun diff`."""

import json
from typing import Annotated

import typer

from samerun.cli import options


def diff(
    first: options.Run,
    second: options.Run,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List what differs between two runs, and the first step at which their logs differ by more than rounding."""
    from samerun.tools.diff.account import Account

    account = Account.of(first, second)
    print(json.dumps(account.as_json()) if as_json else account)
