"""Fetches a model's files from its folder or the hub.

Each is asked for by name, as `from_pretrained` does: a mirror may not list a repository, and a cache may hold a part.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from samerun.config.arguments import bad_argument
from samerun.hf.model_files import MORE_TEMPLATES, NAMES, ModelFiles
from samerun.tensors.lazy import INDEX, WEIGHTS, LazyTensor, open_safetensors, open_shards

_DOWNLOADS_AT_ONCE = 8


def is_hub_name(model: str | os.PathLike[str]) -> bool:
    return isinstance(model, str) and model[:1].isalnum() and model.count("/") < 2 and not Path(model).exists()


def locate(model: str | os.PathLike[str]) -> str:
    """A hub name, or a folder's absolute path."""
    name = os.fspath(model)
    if is_hub_name(model):
        return name
    path = Path(name).expanduser()
    if not name or not (path / "config.json").is_file():
        problem = "has no config.json" if path.is_dir() else "is a file" if path.exists() else "does not exist"
        if (path / "adapter_config.json").is_file():
            raise bad_argument("model", f"is {name!r}, which is an adapter. Name its base here, and it in lora.path.")
        raise bad_argument(
            "model", f"is {name!r}, which {problem}. Give a hub name, or a folder that save_pretrained wrote."
        )
    return str(path.absolute())


def read_files(name: str, revision: str | None) -> ModelFiles:
    """A hub model's are all of one commit, from which its weights are later taken too."""
    if Path(name).is_dir():
        return ModelFiles.read(Path(name), None)
    from huggingface_hub import hf_hub_download, is_offline_mode
    from huggingface_hub.utils import disable_progress_bars
    from transformers.utils.hub import list_repo_templates

    with disable_progress_bars():
        snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        listed = [] if is_offline_mode() else list_repo_templates(name, local_files_only=False, revision=snapshot.name)
        templates = {*listed, *(path.name for path in snapshot.glob(f"{MORE_TEMPLATES}/*.jinja"))}
        more = {f"{MORE_TEMPLATES}/{template.removesuffix('.jinja')}.jinja" for template in templates}
        paths = _fetch(name, snapshot.name, sorted([*NAMES, *more]))
    return ModelFiles({file: path.read_bytes() for file, path in paths.items()}, snapshot.name)


def open_weights(name: str, commit: str | None, may_download: bool = True) -> dict[str, LazyTensor] | None:
    """Under their names in the files. None if the model has no safetensors files."""
    if single := _fetch(name, commit, [WEIGHTS], may_download).get(WEIGHTS):
        return open_safetensors(single)
    if not (index := _fetch(name, commit, [INDEX], may_download).get(INDEX)):
        return None
    if commit:
        _fetch(name, commit, sorted(set(json.loads(index.read_bytes())["weight_map"].values())), may_download)
    return open_shards(index)


def _fetch(name: str, commit: str | None, files: list[str], may_download: bool = True) -> dict[str, Path]:
    """Those of the files that exist."""
    from transformers.utils import cached_file

    if commit is None:
        return {file: path for file in files if (path := Path(name, file)).exists()}
    fetch = partial(
        cached_file,
        name,
        revision=commit,
        local_files_only=not may_download,
        _raise_exceptions_for_missing_entries=False,
    )
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return {file: Path(path) for file, path in zip(files, pool.map(fetch, files), strict=True) if path}
