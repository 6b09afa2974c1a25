"""Reads YAML 1.2, TOML and JSON into plain data, or says on which line it cannot."""

import io
import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, SequenceNode

from samerun.config.schema import FileConfig
from samerun.config.spelling import refuse_thousands, undotted
from samerun.errors import InputError
from samerun.paths import without_secrets

PATH_KEYS = "run_dir", "resume.path", "init.path"
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded, so that a few lines cannot stand for billions of values."""
_PASTED = {
    r"\A```": "this line is Markdown, and no part of the config. Remove it, and the last one.",
    r'^[ \w".:=-]*\xa0': "this line has a no-break space, as text from a web page may. Type a space in its place.",
}
"""What comes along with pasted text, and makes a parser complain of something else."""


def read_settings(path: Path) -> dict[str, Any]:
    parse: dict[str, Any] = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": tomllib.loads, ".json": _parse_json}
    text = _read_text(path)
    if path.suffix.lower() not in parse:
        raise InputError(f"{path} is no config file. Give one that ends in .yaml, .toml or .json.")
    try:
        settings = parse[path.suffix.lower()](text)
        _check_size(settings)
        _check_size(settings := undotted(settings, FileConfig))
        refuse_thousands(settings, FileConfig, text)
    except (YAMLError, ValueError, RecursionError) as error:
        line, cause = _line_and_cause(error, text)
        raise InputError(f"{path}{f':{line}' if line else ''}: {without_secrets(cause)}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. It must map keys to values, as in `duration: 100 steps`.")
    return settings


def parse_override(override: str) -> tuple[str, Any]:
    """The key of a `key=value` argument, and its value, which is read as YAML unless it is a path."""
    key, equals, text = override.partition("=")
    if not (equals and all(key.split("."))):
        raise InputError(f"{without_secrets(override)} is no override. Write key=value, as in optimizer.lr=1e-4.")
    if key in PATH_KEYS and text != "null":
        return key, text
    try:
        if key.count(".") >= MAX_DEPTH:
            raise RecursionError
        _check_size(value := _parse_yaml(text))
    except RecursionError:
        raise InputError(
            f"The override {override:.40}... nests deeper than the {MAX_DEPTH} levels that settings may have."
        ) from None
    except (YAMLError, ValueError):
        if text.lstrip().startswith(("[", "{")):
            raise InputError(
                f"{without_secrets(text)} is no valid list or mapping. Put patterns and URLs in quotes."
            ) from None
        return key, text  # a pattern such as *head* is no valid YAML, but it is clear what is meant
    return key, value


def line_of(path: Path, key: str) -> int | None:
    """The line that sets a dotted key, or else the nearest section around it."""
    try:
        text = _read_text(path)
        if path.suffix.lower() == ".toml":
            return _toml_line_of(text, key)
        return _yaml_line_of(_yaml().compose(text), key)[1]
    except (YAMLError, InputError):
        return None


def _yaml_line_of(node: Any, key: str) -> tuple[int, int | None]:
    """The length of the key's longest prefix that the node defines, and its line. The node's keys may have dots too."""
    if isinstance(node, MappingNode):
        entries = [(str(name.value), name, value) for name, value in node.value]
    else:
        entries = [(str(n), item, item) for n, item in enumerate(node.value if isinstance(node, SequenceNode) else ())]
    found: list[tuple[int, int | None]] = [(0, None)]
    for name, start, value in entries:
        if f"{key}.".startswith(f"{name}."):
            length, line = _yaml_line_of(value, key[len(name) + 1 :]) if key != name else (0, None)
            found.append((len(name) + 1 + length, line or start.start_mark.line + 1))
    return max(found, key=lambda pair: pair[0])


def _toml_line_of(text: str, key: str) -> int | None:
    """tomllib keeps no positions, so it is asked which line is the first to define the key, or the most of it."""
    lines, parts, depth, found = text.split("\n"), key.split("."), 0, None
    for number, line in enumerate(lines, 1):
        if depth < len(parts) and parts[depth] in line:
            cut = line if line.lstrip().startswith("[") else line.partition("=")[0] + "= 0"  # a value may go on
            with suppress(tomllib.TOMLDecodeError):
                if (reached := _depth_of(tomllib.loads("\n".join([*lines[: number - 1], cut])), parts)) > depth:
                    depth, found = reached, number
    return found


def _depth_of(data: Any, parts: list[str]) -> int:
    return 1 + _depth_of(data[parts[0]], parts[1:]) if parts and isinstance(data, dict) and parts[0] in data else 0


def _read_text(path: Path) -> str:
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. To go on with the run in it, give {path / 'config.yaml'}.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES // 1024} KiB that a config file may have.")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _parse_yaml(text: str) -> Any:
    # The limits are checked on the event stream, before a merge key can expand anything.
    depth = aliases = 0
    for event in _yaml().parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        aliases += isinstance(event, AliasEvent)
        if depth > MAX_DEPTH:
            raise RecursionError
        if aliases > 20:
            raise ValueError("it uses more than the 20 aliases that a config file may have")
    return _yaml().load(text)


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                _parse_yaml(text.replace("\t", " "))  # JSON is YAML, whose parser knows the line
                raise ValueError(f"found duplicate key {key!r}")
            mapping[key] = value
        return mapping

    return json.loads(text, object_pairs_hook=unique)


def _check_size(settings: Any) -> None:
    pending, count = [(settings, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if count > MAX_VALUES:
            raise ValueError(f"it expands to more than the {MAX_VALUES:,} values that a config file may have")
        if isinstance(value, dict | list):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]


def _line_and_cause(error: Exception, text: str) -> tuple[int | None, str]:
    if isinstance(error, RecursionError):
        return None, f"it nests deeper than the {MAX_DEPTH} levels that a config file may have."
    if isinstance(error, json.JSONDecodeError | tomllib.TOMLDecodeError | YAMLError):
        for pattern, cause in _PASTED.items():
            if match := re.search(pattern, text, re.MULTILINE):
                return text.count("\n", 0, match.start()) + 1, cause
    if isinstance(error, json.JSONDecodeError):
        is_lax = re.search(r"^\s*(//|/\*|#)|,\s*[]}]", text, re.MULTILINE)
        return error.lineno, f"{error.msg}.{' JSON has no comments, and no comma after a last item.' * bool(is_lax)}"
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line
        if re.match(r" *\t", text.split("\n")[line]):
            return line + 1, "this line is indented with a tab. YAML needs spaces."
        if error.problem == "but found another document":
            return line + 1, "a second YAML document starts here, but a config file has one."
        hint = " Put a pattern that starts with * in quotes." if "alias" in str(error) else ""
        return line + 1, f"{error.problem}.{hint}"
    return None, f"{str(error).removesuffix('.')}."
