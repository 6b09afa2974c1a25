"""The built-in `language-model` task: a small GPT or a Hugging Face model, trained on text files.

See docs/reference/language-model.md.
"""

from samerun.tasks.language_model.model import GPT, next_token_loss
from samerun.tasks.language_model.sampling import generate
from samerun.tasks.language_model.task import export_folder, make_task

__all__ = ["GPT", "export_folder", "generate", "make_task", "next_token_loss"]
