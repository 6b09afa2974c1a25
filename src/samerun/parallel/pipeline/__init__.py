"""`pp=N`: the chain of layers is cut into stages, and micro-batches flow through them.

The order of the passes and the split backward pass are those of `torch.distributed.pipelining`. Its stages
are not used: they fix every shape at the first step, and find those shapes by extra forwards.
"""
