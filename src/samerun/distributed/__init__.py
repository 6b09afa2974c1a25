"""The processes of a run: how they were launched, their rendezvous, and their process groups.

`launch`, `processes` and `background` import no PyTorch, as the command line needs them first.
"""
