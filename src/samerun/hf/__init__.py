"""Transformers and peft models: loading, adapters, chat templates, losses and export.

Both libraries are an extra and take seconds to import, so functions import them when they are called.
"""
