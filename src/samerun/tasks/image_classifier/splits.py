"""How the user asks for the data to be split: by arguments, and by the names of files and folders."""

import re
from dataclasses import dataclass
from pathlib import Path

from samerun import InputError
from samerun.tasks.image_classifier.contents import Overlap

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class DataArguments:
    """The task's arguments of these names."""

    data: Path
    val_data: Path | None
    val_share: float | None
    val_overlap: Overlap
    has_old_defaults: bool

    def refuse_share_beside(self, val: object) -> None:
        if self.val_share is not None:
            raise InputError(
                f"val_share is {self.val_share}, but nothing is held out, as {val} is there to evaluate on. Remove it.",
                "task_args.val_share",
            )


def split_named(name: str) -> str | None:
    """train, val or test, if a word of the name says so, as in seg_train, Testing or imagenet-val-0001.tar."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return next((_SPLITS[word.lower()] for word in reversed(words) if word.lower() in _SPLITS), None)
