"""Computes steps of a stored run again, with the real trainer: to explain one of them, or to branch after it."""
