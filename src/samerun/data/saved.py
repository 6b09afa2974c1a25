"""Folders that `datasets` wrote with `save_to_disk`. Their own lists say which files are data, and of which split."""

import json
import logging
import re
from collections.abc import Collection

from samerun.data.places import File, location, on_disk
from samerun.errors import InputError, listing

logger = logging.getLogger("samerun")

_STATE, _INFO, _DICT = "state.json", "dataset_info.json", "dataset_dict.json"
_TEMPORARY = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")
"""What `map`, `filter` and `shuffle` leave beside the data that they were given."""


def saved_splits(files: list[File]) -> dict[str, list[File]]:
    """Of a folder's or glob's files. Those of a DatasetDict go by their split, and all others under ""."""
    present = set(files)
    datasets = {file.parent for file in files if file.name.endswith(".arrow") or file.name == _INFO}
    if not datasets:
        return {"": files} if files else {}
    shards = {folder: names for folder in datasets if (names := _shards(folder, present)) is not None}
    above = {folder.parent for folder in datasets}
    dicts = {file.parent: _listed(file, "splits") for file in files if file.name == _DICT and file.parent in above}
    for folder, names in dicts.items():
        for name in names:
            if folder / name not in shards:
                raise _incomplete(folder / name / _STATE)

    saved = {location(folder) for folder in (*shards, *dicts)}
    splits: dict[str, list[File]] = {}
    left_out: list[File] = []
    for file in files:
        folder = file.parent
        split = folder.name if folder.name in dicts.get(folder.parent, ()) else ""
        is_shard = file.name in shards.get(folder, ())
        whole = location(file if not is_shard else folder.parent if split else folder)
        if _TEMPORARY.fullmatch(file.name) or (file.name in (_STATE, _INFO, _DICT) and location(folder) in saved):
            continue
        (splits.setdefault(split, []) if saved.isdisjoint(whole.parents) else left_out).append(file)
    if left_out:
        logger.info("Left out, as load_from_disk would not read them: %s.", listing(map(str, left_out), 3))
    return splits


def _shards(folder: File, present: Collection[File]) -> list[str] | None:
    """None if the folder is no saved Dataset."""
    if not (state := folder / _STATE).exists():
        return None
    names = _listed(state, "_data_files")
    for name in names if state in present else ():  # a glob may well take only some
        if folder / name not in present:
            raise _incomplete(folder / name)
    return names


def _listed(file: File, key: str) -> list[str]:
    content = on_disk(file).read_bytes()
    try:
        return [item if isinstance(item, str) else item["filename"] for item in json.loads(content)[key]]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{file} is not as save_to_disk writes it. Save or copy the data set again.") from None


def _incomplete(file: File) -> InputError:
    return InputError(f"{file} is missing, so the saved data set is incomplete. Save or copy it again.")
