"""Servers on loopback for the files of a folder: a plain web server, and a mock of the Hugging Face Hub's API."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Web(SimpleHTTPRequestHandler):
    """Python's own, which has index pages and Last-Modified, but no ETag and no range requests."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.server.intercept(self) or super().do_HEAD()

    def do_GET(self):
        self.server.intercept(self) or super().do_GET()

    def copyfile(self, source, output):
        if isinstance(name := getattr(source, "name", None), str):  # and no index page
            self.server.downloads.append(Path(name).name)
        super().copyfile(source, output)

    def answer(self, status=200, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True


class Hub(Web):
    """The folder's `owner/name` is the data set of that name. It has one commit, which changes with its files."""

    def do_GET(self):
        url = urlsplit(self.path)
        pattern = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        name, action, revision, path = (unquote(part or "") for part in re.fullmatch(pattern, url.path).groups())
        if not (root := Path(self.directory, name)).is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        blobs = {file: hashlib.sha1(file.read_bytes()).hexdigest() for file in root.rglob("*") if file.is_file()}
        commit = hashlib.sha1(str(sorted(blobs.items())).encode()).hexdigest()
        if revision not in ("", "main", "refs/convert/parquet", commit):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if action in ("", "revision"):
            return self.answer(body=json.dumps({"id": name, "sha": commit}).encode())
        if action == "resolve" and (file := root / path).is_file():
            self.server.downloads += [file.name] * (self.command == "GET")
            return self.answer(body=file.read_bytes(), ETag=f'"{blobs[file]}"', X_Repo_Commit=commit)
        if action != "tree" or not (root / path).is_dir():
            return self.answer(404, X_Error_Code="EntryNotFound")
        is_recursive = parse_qs(url.query.lower()).get("recursive") == ["true"]
        tree = [
            {"path": str(entry.relative_to(root)), "oid": blobs.get(entry, "0" * 40), "size": entry.stat().st_size}
            | {"type": "file" if entry in blobs else "directory"}
            for entry in (root / path).glob("**/*" if is_recursive else "*")
        ]
        return self.answer(body=json.dumps(tree).encode())

    do_HEAD = do_GET


@contextmanager
def serving(folder, handler=Web):
    """The server has its `url` and the names of its `downloads`. Its `intercept(request)` may answer in its place."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.url, server.downloads = f"http://127.0.0.1:{server.server_port}", []
        server.intercept, server.handle_error = lambda request: False, lambda *_: None  # clients hang up early
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
