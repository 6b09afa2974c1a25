"""The table of named tasks: the built-in ones, and those that installed packages register. It imports none of them."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from samerun.errors import InputError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True, kw_only=True)
class TaskInfo:
    """What the commands know of a named task. They read it before ranks are forked, so it must not need PyTorch."""

    template: Path | None = None
    """The config that `samerun init` writes."""
    before_training: str = ""
    """What `samerun init` then tells the user to do first."""
    takes_defaults: bool = False
    """Whether the task's function has an optional argument `defaults`, for the run's setting of that name."""
    has_standard_arguments: bool = False
    """Whether `data`, `val_data`, `val_share` and `model` mean what they do in the built-in tasks."""
    has_hugging_face_model: bool = False
    """Whether `model`, `model_config`, `pretrained` and `lora` go to `hf.building.Builder`."""
    scores_without_training_data: bool = False
    """Whether `samerun eval` may give the files of `val_data` as `data` too."""
    answer: str | None = None
    """For `samerun generate` without a Hugging Face model: a `module:function` of the `task_args`, the weights, the
    prompt and the most tokens."""


BUILT_IN = {
    "language-model": (
        "samerun.tasks.language_model:make_task",
        TaskInfo(
            template=_FOLDER / "language_model/template.yaml",
            takes_defaults=True,
            has_standard_arguments=True,
            has_hugging_face_model=True,
            scores_without_training_data=True,
            answer="samerun.tasks.language_model.sampling:greedy_answer",
        ),
    ),
    "image-classifier": (
        "samerun.tasks.image_classifier:make_task",
        TaskInfo(
            template=_FOLDER / "image_classifier/template.yaml",
            before_training="Put a folder of images for each class into images/ beside it.",
            takes_defaults=True,
            has_standard_arguments=True,
        ),
    ),
}

DEMO_CONFIG = _FOLDER / "language_model/demo.yaml"
DEMO_SAMPLE = "samerun.tasks.language_model.sampling:demo_sample"
"""Gives a text to show, from the trained model and its `task_args`."""


def functions() -> dict[str, str]:
    """Each named task's `package.module:function`."""
    registered = {point.name: point.value for point in entry_points(group="samerun.tasks")}
    return registered | {name: function for name, (function, _) in BUILT_IN.items()}


def info_of(task: str | None) -> TaskInfo:
    """The defaults for a task that has registered none, and for a run that names no task."""
    if task in BUILT_IN:
        return BUILT_IN[task][1]
    for point in entry_points(group="samerun.task_info", name=task) if task and ":" not in task else ():
        if not isinstance(info := point.load(), TaskInfo):
            raise InputError(f"The task {task} registers {point.value} as its info, which is no TaskInfo.", "task")
        return info
    return TaskInfo()
