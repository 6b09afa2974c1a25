"""`deepspeed=N`: ZeRO stage 1, 2 or 3 on the DeepSpeed engine.

The engine runs the backward pass, and splits and exchanges gradients and weights. The update is samerun's
own, on views of the engine's partitions, so it is that of every other layout.
"""
