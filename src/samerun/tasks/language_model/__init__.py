"""The built-in `language-model` task: a small GPT, trained on text files. See docs/language-model.md."""

from samerun.tasks.language_model.loss import next_token_loss
from samerun.tasks.language_model.model import GPT
from samerun.tasks.language_model.sampling import generate
from samerun.tasks.language_model.task import make_task

__all__ = ["GPT", "generate", "make_task", "next_token_loss"]
