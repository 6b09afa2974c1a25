"""A data set on the Hugging Face Hub, with the configs and splits that `load_dataset` would find in it."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from ruamel.yaml import YAML

from samerun.data.remote import RemotePath, Server
from samerun.errors import InputError, listing

SIDE_FILES = "README.md", "config.json", "dataset_infos.json"
_F = TypeVar("_F", bound=Path | RemotePath)
# The header of a table shows its delimiter.
_PLAIN_KEYS = {
    "config_name",
    "data_files",
    "data_dir",
    "default",
    "description",
    "version",
    "features",
    "sep",
    "delimiter",
}
_HEADER = re.compile(r"\s*--- *\n(.*?)^---", re.DOTALL | re.MULTILINE)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*\..*")


class HubServer(Server):
    """It reads one commit, so that a push during the download cannot mix two."""

    def _connect(self, url: str, options: Mapping[str, Any]) -> tuple[str, str]:
        from huggingface_hub import HfApi, HfFileSystem

        self._client = HfFileSystem(**options, skip_instance_cache=True)
        place = self._client.resolve_path(url := url.rstrip("/"))
        api = HfApi(self._client.endpoint, self._client.token)
        self._root = f"datasets/{place.repo_id}@{api.dataset_info(place.repo_id, revision=place.revision).sha}"
        return url.removesuffix(place.path_in_repo).rstrip("/"), place.path_in_repo

    def key(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _cause(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "it does not exist, or is private. Check the name and the revision, or log in with `hf auth login`."
        return super()._cause(error)


@dataclass(frozen=True)
class _Config:
    patterns: dict[str, list[str]]
    """By split, or under "" if the card names none."""
    is_default: bool
    options: list[str]
    """Its arguments for a reader of `datasets`, such as `filters`."""

    @classmethod
    def of(cls, card: Mapping[str, Any]) -> Self:
        patterns: dict[str, list[str]] = {}
        for entry in _as_list(card.get("data_files") or "**"):
            split, paths = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("", entry)
            patterns[split] = patterns.get(split, []) + [
                posixpath.normpath(posixpath.join(card.get("data_dir") or "", path)) for path in _as_list(paths)
            ]
        is_default = bool(card.get("default")) or card["config_name"] == "default"
        return cls(patterns, is_default, [key for key in card if key not in _PLAIN_KEYS])


def declared_splits(place: RemotePath, files_of: Callable[[RemotePath], list[_F]]) -> dict[str, list[_F]]:
    """The files of each split of the config that `place` stands for. Empty if the data set's card has no such config.

    The repository stands for its default config, and a name after it for the config of that name.
    """
    root, configs = RemotePath(place.server, ""), _configs(place.server)
    name = place.path or _default(configs, root)
    if name not in configs:
        if configs and "/" not in name and not place.is_glob and not place.exists():
            raise InputError(f"{root} has no file, folder or config {name!r}. Its configs are {listing(configs, 20)}.")
        return {}
    if options := configs[name].options:
        raise InputError(
            f"The card of {root} sets {listing(options)} for the config {name}, which would not be applied. To read "
            "its files as they are, give a glob. Or give a folder that save_to_disk wrote from load_dataset's result."
        )
    splits = {}
    for split, patterns in configs[name].patterns.items():
        splits[split] = [file for pattern in patterns for file in files_of(root / pattern)]
        if not splits[split]:
            raise InputError(f"The card of {root} names {listing(patterns)}, but no data files are there. Give a glob.")
    return splits


def sharded_splits(files: list[_F]) -> dict[str, list[_F]]:
    """By names such as unsupervised-00000-of-00001.parquet, if all are such and lie in one folder."""
    splits: dict[str, list[_F]] = {}
    for file in files:
        if not (shard := _SHARD.fullmatch(file.name)) or file.parent != files[0].parent:
            return {"": files}
        splits.setdefault(shard[1], []).append(file)
    return splits if len(splits) > 1 else {"": files}


def _configs(server: Server) -> dict[str, _Config]:
    if not (card := RemotePath(server, "README.md")).exists():
        return {}
    header = _HEADER.match(card.local.read_text("utf-8-sig", "replace"))
    try:
        settings = YAML(typ="safe").load(header[1] if header else "") or {}
        return {str(config["config_name"]): _Config.of(config) for config in settings.get("configs") or ()}
    except Exception as error:  # YAML's errors, and those of a card of any other shape
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"The configs in {card} cannot be read ({cause}). Name the files, or give a glob.") from None


def _default(configs: Mapping[str, _Config], root: RemotePath) -> str:
    if len(names := [name for name, config in configs.items() if config.is_default] or list(configs)) > 1:
        raise InputError(f"{root} has the configs {listing(configs, 20)}. Add one's name, as in {root / names[0]}.")
    return names[0] if names else ""


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
