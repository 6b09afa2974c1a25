"""Hugging Face models in the `language-model` task. See docs/hugging-face.md.

transformers and peft are an extra and take seconds to import, so functions import them when they are called.
"""
