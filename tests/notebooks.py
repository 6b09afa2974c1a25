"""Runs cells in a real Jupyter kernel, which is reached through files in a private folder and through no port."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jupyter_client import KernelManager

_SECONDS = 500
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Output:
    text: str = ""
    """All that the cell shows, in order: both streams, displays and its value."""
    error: str | None = None
    """The name of the exception's class."""
    traceback: str = ""


class Notebook:
    """A kernel of this interpreter that works in `folder`. Use it in a `with`."""

    def __init__(self, folder):
        self._sockets = tempfile.TemporaryDirectory()
        own = Path(self._sockets.name)
        self.manager = KernelManager(transport="ipc", ip=str(own / "kernel"), connection_file=str(own / "kernel.json"))
        # Under pytest, ipykernel would not show what is written to the file descriptors 1 and 2.
        environ = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(folder), env=environ | {"IPYTHONDIR": str(own / "ipython")})
        self._client = self.manager.client()

    def __enter__(self):
        self._client.start_channels()
        self._client.wait_for_ready(_SECONDS)
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()

    def run(self, cell, interrupt_at=None):
        """The kernel is interrupted once the cell has shown the text `interrupt_at`."""
        output = Output()

        def take(message):
            nonlocal interrupt_at
            content = message["content"]
            if message["msg_type"] == "error":
                output.error, output.traceback = content["ename"], _COLOURS.sub("", "\n".join(content["traceback"]))
            output.text += _COLOURS.sub("", content.get("text") or content.get("data", {}).get("text/plain", ""))
            if interrupt_at and interrupt_at in output.text:
                interrupt_at = None
                self.manager.interrupt_kernel()

        self._client.execute_interactive(
            cell, output_hook=take, timeout=_SECONDS, allow_stdin=False, stop_on_error=False
        )
        return output


def run_cells(cells, folder):
    """The text that each cell shows, from one new kernel. No cell may raise."""
    with Notebook(folder) as notebook:
        texts = []
        for cell in cells:
            output = notebook.run(cell)
            assert not output.error, f"{cell}\n{output.text}\n{output.traceback}"
            texts.append(output.text)
        return texts
