"""Finds the code that a config names, and makes its task and its hooks."""

import importlib
import importlib.util
import inspect
import json
import os
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NotRequired, cast

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from samerun import tasks
from samerun.config import FileConfig
from samerun.config.changes import differences, flatten
from samerun.config.defaults import settled
from samerun.config.files import ConfigSource, as_data
from samerun.config.messages import complaint
from samerun.config.spelling import respelled, section_for
from samerun.config.words import translate
from samerun.errors import InputError, listing, suggest
from samerun.paths import is_url

if TYPE_CHECKING:
    from samerun.hooks import Hook
    from samerun.task import Task


def check_references(config: FileConfig, source: ConfigSource) -> None:
    """What can be checked without running any of the user's code."""
    _locate(config.task, "task", source)
    for hook in config.hooks:
        _locate(hook, "hooks", source)


def load_task(config: FileConfig, source: ConfigSource) -> tuple["Task", FileConfig]:
    """The task, and the config with the paths among its arguments resolved."""
    from samerun.device.kernels import KernelFlags
    from samerun.device.randomness import Generators
    from samerun.task import Task

    with KernelFlags(config.deterministic, config.exact, config.tf32, autotunes=False).applied():
        Generators(config.seed).seed_plainly()  # for data that a module makes as it is imported
        function = _load(config.task, "task", source)
        arguments, recorded = bind_arguments(function, config, source)
        if tasks.info_of(config.task).takes_defaults:
            arguments["defaults"] = config.defaults
        Generators(config.seed).seed_plainly()
        task = function(**arguments)
    if not isinstance(task, Task):
        raise InputError(f"task is {config.task}, which gave a {type(task).__name__}, not a samerun.Task.", "task")
    return task, config.updated(task_args=recorded)


def load_stored_task(
    config: FileConfig,
    source: ConfigSource,
    header: Mapping[str, Any] | None,
    run_dir: Path | None,
    is_branch: bool = False,
) -> tuple["Task", FileConfig]:
    """As `load_task`, under the defaults of the run with this header and from its copy of the model's files, if any."""
    from samerun.checkpoint import model_copy
    from samerun.checkpoint.record import Record

    config = settled(config, header["settings"] if header else None, is_branch)
    if not (header and (task_args := _same_model(config, source, header, run_dir))):
        return load_task(config, source)
    with model_copy.read(Record.of(header), run_dir).in_use():
        return load_task(config.updated(task_args=task_args), source)


def load_coming_task(
    config: FileConfig, source: ConfigSource, branch_point: Path | None = None
) -> tuple["Task", FileConfig]:
    """As `load_stored_task`, for the checkpoint that a launch would resume, if any."""
    from samerun.checkpoint.resume import coming_checkpoint

    checkpoint, is_branch = coming_checkpoint(config, branch_point)
    header, run_dir = (checkpoint.header, checkpoint.run_dir) if checkpoint else (None, None)
    return load_stored_task(config, source, header, config.resume.path if branch_point else run_dir, is_branch)


def load_hooks(config: FileConfig, source: ConfigSource) -> list["Hook"]:
    return [_load(reference, "hooks", source)() for reference in config.hooks]


def bind_arguments(
    function: Callable[..., Any], config: FileConfig, source: ConfigSource
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`task_args`, checked against the function's signature: to call it with, and to record."""
    try:
        hints = typing.get_type_hints(function)
    except (NameError, TypeError):
        hints = {}
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    recorded, has_hub_names = {}, tasks.info_of(config.task).has_hugging_face_model
    for name, value in config.task_args.items():
        value = respelled(value, hints.get(name, type(defaults.get(name))))
        key, is_declared = f"task_args.{name}", _mentions_path(hints.get(name))
        if is_declared and isinstance(value, dict) and tasks.info_of(config.task).has_standard_arguments:
            recorded[name] = _resolve_dict(value, key, source, dict[Path, float] in typing.get_args(hints[name]))
        elif name == "revision" and has_hub_names:
            recorded[name] = value
        elif name == "chat_template" and has_hub_names:
            recorded[name] = _resolve_unless_hub_name(value, key, source)
        elif name == "lora" and has_hub_names and isinstance(value, dict) and "path" in value:
            recorded[name] = value | {"path": _resolve_unless_hub_name(value["path"], f"{key}.path", source)}
        else:
            recorded[name] = _resolve_paths(value, key, source, is_declared)
    known = {name: hint for name, hint in hints.items() if _is_checkable(hint)}
    schema = _schema_of(inspect.signature(function), known)
    try:
        # Strict JSON mode makes a Path of a string and a tuple of a list, but no number of "3" or true.
        typed = {name: value if name in known else None for name, value in recorded.items()}
        converted = TypeAdapter(schema).validate_json(json.dumps(typed, default=str), strict=True)
    except ValidationError as error:
        raise _explain(error, config.task, list(schema.__annotations__)) from None
    checked = {name: _with_urls(value, recorded[name]) for name, value in converted.items() if name in known}
    return recorded | checked, recorded


def _with_urls(converted: Any, given: Any) -> Any:
    """A URL stays text, since a `Path` would merge its slashes."""
    if isinstance(converted, Path) and is_url(given):
        return given
    if type(converted) in (list, tuple) and isinstance(given, list) and len(converted) == len(given):
        return type(converted)(map(_with_urls, converted, given))
    if type(converted) is dict and isinstance(given, dict) and len(converted) == len(given):
        return dict(map(_with_urls, converted.items(), map(list, given.items())))
    return converted


def _same_model(
    config: FileConfig, source: ConfigSource, saved: Mapping[str, Any], run_dir: Path | None
) -> dict[str, Any] | None:
    """`task_args`, if they name the saved run's model, template and adapter. Those may be paths that are gone."""
    has_model = tasks.info_of(config.task).has_hugging_face_model
    if not (has_model and isinstance(config.task_args.get("model"), str)) or "task" not in saved["settings"]:
        return None

    def is_changed(key: str) -> bool:
        settings = as_data(config) | {"task_args": arguments}
        return key in differences(saved["settings"], settings, run_dir, saved.get("working_dir"))

    arguments = dict(config.task_args)
    given = dict(flatten(arguments))
    for name in "model", "revision", "chat_template", "lora.path":
        if is_changed(key := f"task_args.{name}") and name in given:
            section, last = section_for(arguments, name)
            section[last] = _resolve_paths(given[name], key, source, is_declared=True)
        if is_changed(key):
            return None
    return arguments


def _is_checkable(hint: Any) -> bool:
    try:
        return hint is not Any and TypeAdapter(hint).pydantic_complete
    except PydanticUserError:
        return False  # a type that pydantic does not know


def _schema_of(signature: inspect.Signature, hints: dict[str, Any]) -> Any:
    """A TypedDict, since a BaseModel could not have a field called `model_config`."""
    fields: dict[str, Any] = {
        p.name: hints.get(p.name, Any) if p.default is p.empty else NotRequired[hints.get(p.name, Any)]
        for p in signature.parameters.values()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    schema = cast(Any, TypedDict)("task_args", fields)
    return with_config(ConfigDict(extra="ignore" if takes_any else "forbid"))(schema)


def _explain(error: ValidationError, task: str, names: list[str]) -> InputError:
    unknown = "extra_forbidden", "unexpected_keyword_argument"
    finding = min(error.errors(), key=lambda finding: (finding["type"] not in unknown, finding["type"] != "missing"))
    name, *inner = finding["loc"]
    key = f"task_args.{name}"
    if finding["type"] == "extra_forbidden" and not inner:
        hint = suggest(str(name), names) or f" It takes {listing(names, 20) or 'none'}."
        return InputError(f"{key} is no argument of {task}.{hint}", key)
    if finding["type"] == "missing" and not inner:
        return InputError(f"{key} is required by {task}. Set it.", key)
    if finding["type"] in unknown:
        return InputError(f"{key} has the unknown key {inner[-1]}.", key)
    if finding["type"] == "missing":
        return InputError(f"{key} {'has too few items' if isinstance(inner[-1], int) else f'lacks {inner[-1]}'}.", key)
    item = f"[{inner[-1]}]" if inner and isinstance(inner[-1], int) else ""
    return InputError(f"{key}{item} {complaint(key, finding, BaseModel)}", key)


def _mentions_path(hint: Any) -> bool:
    return hint is Path or any(map(_mentions_path, typing.get_args(hint)))


def _resolve_paths(value: Any, key: str, source: ConfigSource, is_declared: bool) -> Any:
    """An argument is a path if it is annotated as one, or else if it has a / or a . and names a file or folder."""
    if isinstance(value, list):
        return [_resolve_paths(item, key, source, is_declared) for item in value]
    if not (isinstance(value, str) and value.strip()) or "://" in value or "\0" in value:
        return value
    try:
        path = source.resolve(key, value)
        is_path = is_declared or ({"/", "."} & set(value) and value.strip("./") and path.exists())
    except (OSError, RuntimeError):
        return value
    return str(path) if is_path else value


def _resolve_unless_hub_name(value: Any, key: str, source: ConfigSource) -> Any:
    """It is a path if there is such a file or folder, or if no model could have that name."""
    path = _resolve_paths(value, key, source, is_declared=True)
    if path == value or os.path.lexists(path) or value.startswith((".", "~")) or value.endswith((".jinja", "/")):
        return path
    return value


def _resolve_dict(value: dict[str, Any], key: str, source: ConfigSource, is_mixture: bool) -> dict[str, Any]:
    """A mixture has its paths as keys, and named sets have theirs as values."""
    if not is_mixture:
        return {name: _resolve_paths(paths, f"{key}.{name}", source, True) for name, paths in value.items()}
    for path, weight in value.items():
        if type(weight) not in (int, float):
            raise InputError(f"{key} gives {path} the weight {weight!r}. Give a plain number, such as 3.", key)
    return {_resolve_paths(str(path), f"{key}.{path}", source, True): weight for path, weight in value.items()}


def _locate(reference: str, setting: str, source: ConfigSource) -> tuple[str, str]:
    """The file or module, and the function's name in it."""
    if setting == "task" and ":" not in reference:
        registered = tasks.functions()
        if reference not in registered:
            hint = translate("task", reference) or suggest(reference, registered)
            hint = hint or f" Give {listing(registered)}, or file.py:function."
            raise InputError(f"task is {reference!r}, which is no known task.{hint}", setting)
        reference = registered[reference]
    where, _, function = reference.rpartition(":")
    if not (where and function):
        raise InputError(f"{setting} has {reference!r}. Give file.py:function or package.module:function.", setting)
    if where.lower().endswith(".py"):
        if not Path(where).is_file():
            raise InputError(f"{setting} names the file {where}, which does not exist.", setting)
        return where, function
    for folder in (source.file.absolute().parent, Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    package = where.partition(".")[0]
    if not package.isidentifier() or importlib.util.find_spec(package) is None:
        raise InputError(f"{setting} names the module {where}, which is not installed.", setting)
    return where, function


def _load(reference: str, setting: str, source: ConfigSource) -> Callable[..., Any]:
    where, name = _locate(reference, setting, source)
    try:
        module = _import_file(Path(where)) if where.lower().endswith(".py") else importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # an import inside the user's code, which keeps its traceback
        raise InputError(f"{setting} names the module {where}, which does not exist.", setting) from None
    if not callable(function := getattr(module, name, None)):
        hint = suggest(name, [key for key, value in vars(module).items() if callable(value)])
        raise InputError(f"{setting} names the function {name}, which {where} does not have.{hint}", setting)
    return function


def _import_file(path: Path) -> ModuleType:
    """Import a file once, as a script would be: the files beside it can be imported, and its classes pickled."""
    for name in (path.stem, f"samerun_user_{abs(hash(path)):x}"):
        if name not in sys.modules and (not name.isidentifier() or name not in sys.stdlib_module_names):
            break
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
