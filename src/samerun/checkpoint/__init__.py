"""Run folders and their checkpoints. docs/checkpoint-format.md describes what is on disk."""
