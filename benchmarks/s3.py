"""S3 servers on loopback: moto's, for the tests and the kill benchmark, and SeaweedFS, a real one."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError
from s3fs import S3FileSystem

BUCKET = "s3://bucket"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SEAWEEDFS_PARTS = "master", "volume", "filer", "s3"
_SEAWEEDFS_PORTS = [f"{part}.port{kind}" for part in _SEAWEEDFS_PARTS for kind in ("", ".grpc")]


@contextmanager
def server() -> Iterator[str]:
    """Meanwhile this process's environment points to it, and keeps clients from looking anywhere else."""
    command = [sys.executable, __file__, str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with _pointing_to(address := f"http://127.0.0.1:{int(process.stdout.readline())}"):
                _DIRECT.open(urllib.request.Request(f"{address}/bucket", method="PUT")).close()
                yield address
        finally:
            process.kill()


def require_weed() -> str:
    return shutil.which("weed") or sys.exit(
        "SeaweedFS's program, weed, is not on PATH. Install the package seaweedfs of conda-forge, "
        "or leave that store out with --stores disk moto."
    )


@contextmanager
def seaweedfs() -> Iterator[str]:
    """As `server`."""
    from samerun.distributed.processes import die_with_parent

    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _SEAWEEDFS_PORTS]
        ports = {name: probe.getsockname()[1] for name, probe in zip(_SEAWEEDFS_PORTS, probes, strict=True)}
    address = f"http://127.0.0.1:{ports['s3.port']}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(_pointing_to(address))
        command = [
            *(require_weed(), "server", "-s3", f"-dir={folder}", "-master.telemetry=false"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024"),
            *("-master.peers=none", "-volume.max=32"),
            *(f"-{name}={port}" for name, port in ports.items()),
            *(f"-{part}.localSocket={folder / part}.socket" for part in ("filer", "s3")),
        ]
        for part in _SEAWEEDFS_PARTS:  # it has no option to put these elsewhere
            left = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            stack.callback(left.unlink, missing_ok=True)
        log, dying = stack.enter_context((folder / "log").open("w")), partial(die_with_parent, os.getpid())
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, preexec_fn=dying))
        stack.callback(process.kill)
        client, deadline = botocore.session.Session().create_client("s3"), time.monotonic() + 60
        while error := _error_of(client.put_object, Key="ready", Body=b"1"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start: {error}\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
            _error_of(client.create_bucket)
        _require_conditional_create(client)
        yield address


def _require_conditional_create(client: Any) -> None:
    """Of the writers that create an object at once, exactly one must succeed. A run's lease relies on that."""

    def create(key: str) -> Exception | None:
        return _error_of(client.put_object, Key=key, Body=b"1", IfNoneMatch="*")

    with ThreadPoolExecutor(3) as pool:
        for number in range(3):  # few, as the losers of its lock on a key try again only after a second
            if (errors := list(pool.map(create, [f"created-{number}"] * 3))).count(None) != 1:
                raise RuntimeError(f"Three writes with If-None-Match: * to one key had these errors: {errors}.")


def _error_of(request: Callable[..., object], **fields: object) -> Exception | None:
    try:
        request(Bucket="bucket", **fields)
    except (BotoCoreError, ClientError) as error:
        return error
    return None


@contextmanager
def _pointing_to(address: str) -> Iterator[None]:
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ |= {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        "AWS_ENDPOINT_URL": address,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CSM_ENABLED": "false",
        "AWS_MAX_ATTEMPTS": "1",  # so that the retries are samerun's
    }
    S3FileSystem.clear_instance_cache()  # a client keeps the address that it was made with
    try:
        yield
    finally:
        S3FileSystem.clear_instance_cache()
        os.environ.clear()
        os.environ.update(before)


def fail_every(address: str, count: int) -> int:
    """Have one of each `count` requests fail, before or after it is carried out. Gives how many have so far."""
    with _DIRECT.open(f"{address}/_fail_every/{count}") as answer:
        return int(answer.read())


def _serve(parent: int) -> None:
    import io
    import itertools
    import logging
    import threading

    from moto.server import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    from samerun.distributed.processes import exit_with_parent

    s3, one_at_a_time, requests = create_backend_app("s3"), threading.Lock(), itertools.count()
    faults = {"every": 0, "so far": 0}

    @Request.application
    def answer(request: Request) -> Response:
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())  # or a frozen client would hold the lock
        with one_at_a_time:  # S3 checks a write's condition and makes it in one step, and moto does not
            if request.path.startswith("/_fail_every/"):
                faults["every"] = int(request.path.rpartition("/")[2])
                return Response(str(faults["so far"]))
            fails = bool(faults["every"]) and next(requests) % faults["every"] == 0
            faults["so far"] += fails
            if not fails or faults["so far"] % 2 == 0:
                response = Response.from_app(s3, request.environ, buffered=True)
                if not fails:
                    return response
            return Response("<Error><Code>InternalError</Code><Message>Try again.</Message></Error>", 500)

    exit_with_parent(parent)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listening = make_server("127.0.0.1", 0, answer, threaded=True)
    print(listening.port, flush=True)
    listening.serve_forever()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
