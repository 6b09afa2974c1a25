"""The data files that one file, folder or glob stands for, on a disk or at a URL."""

from dataclasses import dataclass
from pathlib import Path

from samerun.data import files as data_files
from samerun.data import hub
from samerun.data.places import File, place_of
from samerun.data.remote import RemotePath
from samerun.data.saved import saved_splits
from samerun.errors import InputError, listing, suggest
from samerun.text.named_splits import has_data_extension
from samerun.text.records import Reading
from samerun.text.side_files import without_side_files


@dataclass(frozen=True)
class Found:
    place: File
    files: list[File]
    splits: dict[str, list[File]]
    """The same files by their split, if a DatasetDict or a data set on the hub declares that."""


def find(source: object, reading: Reading, setting: str) -> Found:
    place = place_of(source, setting)
    try:
        with data_files.reading(place, setting):
            splits = _by_split(place, reading, setting)
            files = list(dict.fromkeys(file for files in splits.values() for file in files))
            if not files:
                raise InputError(f"No data files are found at {place}. Check the path.")
            if "" in splits and not reading.has_old_defaults:
                files = without_side_files(files, reading.format, setting)
    except InputError as error:
        raise InputError(str(error), setting) from None
    if (others := set(splits.pop("", ())).intersection(files)) and splits:
        raise InputError(
            f"{place} holds a DatasetDict and other data, such as {listing(sorted(map(str, others)), 1)}. "
            f"List each in {setting}.",
            setting,
        )
    return Found(place, files, splits)


def _by_split(place: File, reading: Reading, setting: str) -> dict[str, list[File]]:
    """Files of no declared split are under ""."""
    if isinstance(place, Path):
        files = list[File](_expand(place, setting))
    elif isinstance(place.server, hub.HubServer) and not (place.is_glob or place.is_file()):
        return _on_the_hub(place, reading)
    else:
        files = list[File](place.files(is_hidden))
    if not files:
        raise InputError(f"No files are found at {place}. Check the path.")
    return {"": files} if files == [place] else saved_splits(files)


def _on_the_hub(place: RemotePath, reading: Reading) -> dict[str, list[File]]:
    def data_in(source: RemotePath) -> list[File]:
        """As `load_dataset` does, it leaves out a repository's figures, papers and scripts."""
        files = [file for file in source.files(is_hidden) if file.name not in hub.SIDE_FILES]
        return [*filter(has_data_extension, files)] or [*(files if reading.format else [])]

    if splits := hub.declared_splits(place, data_in) or saved_splits(data_in(place)):
        return hub.sharded_splits(splits[""]) if [*splits] == [""] else splits
    raise InputError(f"No data files of a known format are found at {place}. Give a glob, or set task_args.format.")


def _expand(source: Path, setting: str) -> list[Path]:
    # Only the part that does not exist as written is a pattern: a folder may well be called "books [en]".
    base = next(path for path in (source, *source.parents) if path.exists())
    pattern = source.relative_to(base)
    if base == source:
        matches = [source]
    elif any(character in str(pattern) for character in "*?["):
        try:
            matches = sorted(base.glob(str(pattern)))
        except ValueError as error:
            raise InputError(f"{source} is not a glob: {error}.", setting) from None
        if not any(is_hidden(part) for part in pattern.parts):
            matches = [path for path in matches if not any(map(is_hidden, path.relative_to(base).parts))]
    else:
        names = [path.name for path in base.iterdir()] if base.is_dir() else []
        hint = " Braces are not expanded: use a glob, with * or [0-3]." if "{" in str(pattern) else ""
        raise InputError(f"{source} does not exist.{hint or suggest(pattern.parts[0], names)}", setting)

    files = [Path(file) for path in matches for file in (data_files.walk(path, is_hidden) if path.is_dir() else [path])]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a broken link, a pipe or a device. Data must be in regular files.", setting)
    return files


def is_hidden(name: str) -> bool:
    return data_files.is_ignored(name) or name == "__pycache__"
