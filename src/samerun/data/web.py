"""A web server as a source of data. Its folders are its index pages, and any file may turn out to be a web page."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from samerun.data.remote import Info, Server
from samerun.errors import InputError, missing_extra
from samerun.paths import without_secrets

_SECONDS_OF_SILENCE = 60
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(["'])(.*?)\1""", re.IGNORECASE)
_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<(\?xml|!--)[^>]*>\s*)*<(!doctype html|html|head|body|meta)\b", re.IGNORECASE)


class WebServer(Server):
    wildcards = "*["

    def _connect(self, url: str, options: Mapping[str, Any]) -> tuple[str, str]:
        import fsspec

        try:
            import aiohttp
        except ImportError:
            raise missing_extra("http", f"Reading {without_secrets(url)}", self.setting) from None

        options = {**fsspec.config.conf.get("http", {}), **options}
        # By default, aiohttp gives a whole download five minutes, and ignores the proxy's variables and ~/.netrc.
        timeout = aiohttp.ClientTimeout(sock_connect=_SECONDS_OF_SILENCE, sock_read=_SECONDS_OF_SILENCE)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})}
        self._client = fsspec.filesystem("http", **options, skip_instance_cache=True)
        parts, shown = urlsplit(url), urlsplit(without_secrets(url))
        if (parts.hostname, parts.port) != (shown.hostname, shown.port):
            raise ValueError("a part of the password would be taken for the host")
        self._query = f"?{parts.query}" if parts.query else ""
        return f"{parts.scheme}://{parts.netloc}", parts.path.removeprefix("/")

    def url(self, path: str) -> str:
        return f"{self.start}/{path}{self._query}"

    key = url

    def name(self, part: str) -> str:
        return unquote(part)

    def info(self, path: str) -> Info:
        try:
            info = self._client.info(self.url(path))
        except FileNotFoundError as error:  # which fsspec makes of every error
            if getattr(error.__cause__, "status", None) in (404, 410):
                raise
            raise error.__cause__ or error from None
        is_folder = not path or path.endswith("/") or unquote(urlsplit(info["url"]).path) == unquote(f"/{path}/")
        with suppress(KeyError, ValueError):
            info["mtime"] = parsedate_to_datetime(info["Last-Modified"])
        return {
            **info,
            "type": "directory" if is_folder and info.get("mimetype", "text/html") == "text/html" else "file",
        }

    def entries(self, folder: str) -> Mapping[str, Info]:
        """The links of its index page that lead one level down. fsspec's `ls` also takes those that sort the page."""
        path = f"{folder.rstrip('/')}/".lstrip("/")
        page = self._client.cat_file(self.url(path)).decode(errors="replace")
        host, entries = urlsplit(self.start).hostname, {}
        for _, target in _LINK.findall(page):
            link = urlsplit(urljoin(f"{self.start}/{path}", unescape(target)))
            above, _, part = link.path.rstrip("/").rpartition("/")
            if link.hostname == host and part and unquote(f"{above}/") == unquote(f"/{path}"):
                entries[part] = {"type": "directory" if link.path.endswith("/") else "file"}
        return entries

    def download(self, path: str, to: Path) -> None:
        super().download(path, to)
        with to.open("rb") as file:
            if _PAGE.match(file.read(4096)):
                raise InputError(
                    f"{without_secrets(self.url(path))} gives an HTML page, such as a login or a preview, and not "
                    "data.\nGive the link to the raw file. To learn HTML pages, download them first.",
                    self.setting,
                )

    def _may_pass(self, error: BaseException) -> bool:
        return super()._may_pass(error) and getattr(error, "status", 500) >= 429

    def _cause(self, error: Exception) -> str:
        status = getattr(error, "status", 0)
        if status in (401, 403):
            return (
                f"the server refuses it ({status}). Give the URL with a valid password or token. A run folder keeps "
                "none, so a command that starts from one needs the URL again. For a folder or a glob, the "
                "server must also allow index pages."
            )
        if status >= 400:
            return f"the server answers {status}. Check the URL, or try again later."
        if isinstance(error, FileNotFoundError):
            return "it does not exist (404). A folder or a glob needs an index page. Without one, list the files."
        if isinstance(error, ValueError) and not isinstance(error, OSError):  # its text may quote the password
            return "it is no valid URL. Check its host and port, and percent-encode any / ? # or @ in a password."
        if type(error).__name__ == "TooManyRedirects":
            return "it redirects without end, as a site that wants a login may. Give the link to the raw file."
        if isinstance(error, EOFError) or "Payload" in type(error).__name__:
            return "the download was cut short, again and again. Check the connection, and start again."
        return super()._cause(error)
