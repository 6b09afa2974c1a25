"""Config files: a file and its `key=value` overrides in, a run's resolved config.yaml out."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from samerun.config.parsing import PATH_KEYS, line_of, parse_override, read_settings
from samerun.config.schema import Config, FileConfig
from samerun.config.spelling import section_for
from samerun.errors import InputError
from samerun.paths import as_path, is_url, without_secrets


@dataclass(frozen=True)
class ConfigSource:
    """Where settings come from. Paths in the file are relative to it, and those in overrides to here."""

    file: Path
    overrides: Sequence[str] = ()

    def load(self) -> FileConfig:
        return self.overriding({str(key): value for key, value in read_settings(self.file).items()})

    def overriding(self, settings: dict[str, Any]) -> FileConfig:
        """Apply the overrides to these settings, in place of the file's, and resolve their paths."""
        for key, value in map(parse_override, self.overrides):
            section, name = section_for(settings, key)
            section[name] = value
        if settings.get("run_dir") is None:
            settings["run_dir"] = self.file.absolute().parent / "runs" / self.file.stem
        with self.locating_errors():
            config = FileConfig(**settings)
        for key in PATH_KEYS:
            if path := attrgetter(key)(config):
                section, name = section_for(settings, key)
                section[name] = self.resolve(key, path)
        settings["task"] = self._resolve_code("task", config.task)
        settings["hooks"] = [self._resolve_code("hooks", hook) for hook in config.hooks]
        return FileConfig(**settings)

    def resolve(self, key: str, path: str | Path) -> Path:
        if is_url(path):
            return as_path(path)
        folder = Path.cwd() if self.is_overridden(key) else self.file.absolute().parent
        return (folder / Path(path).expanduser()).resolve()

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the file and line before the message of an error that is about a setting, which it may quote."""
        try:
            yield
        except InputError as error:
            error.args = (without_secrets(str(error)),)
            if error.setting is None or self.is_overridden(error.setting):
                raise
            line = line_of(self.file, error.setting)
            raise InputError(f"{self.file}{f':{line}' if line else ''}: {error}") from None

    def _resolve_code(self, key: str, reference: str) -> str:
        file, _, function = reference.rpartition(":")
        return f"{self.resolve(key, file)}:{function}" if file.lower().endswith(".py") else reference

    def is_overridden(self, key: str) -> bool:
        return any(f"{key}.".startswith(override.partition("=")[0] + ".") for override in self.overrides)


def as_data(config: Config, has_own_optimizer: bool = False) -> dict[str, Any]:
    """All settings as JSON values, with the defaults filled in, the code to run first, and no secrets."""
    data = config.model_dump(mode="json", fallback=lambda value: getattr(value, "__name__", str(value)))
    data["batch"]["micro"] = config.batch.micro or config.batch.size
    for section, name in ((data, "run_dir"), (data["resume"], "path"), (data["init"], "path")):
        section[name] = section[name] and str(as_path(section[name]).resolve())
    if has_own_optimizer:  # written out, the defaults would override that optimizer's own values
        for key in {"lr", "weight_decay"} - config.optimizer.model_fields_set:
            del data["optimizer"][key]
    return without_secrets({key: data[key] for key in ("task", "task_args", "hooks") if key in data} | data)


def as_yaml(config: Config, has_own_optimizer: bool = False) -> str:
    """The text of a run folder's config.yaml, which stays right when the folder moves."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(as_data(config, has_own_optimizer) | {"run_dir": "."}, text)
    return text.getvalue()
