"""The built-in `image-classifier` task: a timm model, trained on a folder per class.

See docs/reference/image-classifier.md.
"""

from samerun.tasks.image_classifier.task import make_task

__all__ = ["make_task"]
