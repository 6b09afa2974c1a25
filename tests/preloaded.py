"""The fork server imports this, and so does once what would cost each rank seconds."""

import gc
import os
from importlib import import_module

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "timm.optim",
    "samerun.cli.app",
    "samerun.engine.trainer",
):
    import_module(name)

# At its limit the compiler would go on uncompiled, and so with other bits.
import_module("torch._dynamo").config.fail_on_recompile_limit_hit = True

if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # else this would start CUDA, which no fork survives
    import_module("torch._inductor.compile_fx")
    # For the keys of its cache, the compiler hashes the files of PyTorch and of Triton.
    codecache = import_module("torch._inductor.codecache")
    codecache.torch_key()
    codecache.CacheBase.get_system()

gc.freeze()  # or each full collection takes a second, and copies the pages that a rank shares with the server
