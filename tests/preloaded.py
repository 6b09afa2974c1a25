"""The fork server imports this, and so does once what would cost each rank seconds."""

import gc
import os
import pkgutil
from importlib import import_module

import samerun

gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "timm.optim",
    "samerun.tasks.language_model",
    "tests.runs",
    "tests.toys",
):
    import_module(name)

for module in pkgutil.walk_packages(samerun.__path__, "samerun."):
    if not any(word in module.name for word in ("__main__", "deepspeed", "trackers")):
        import_module(module.name)

# At its limit the compiler would go on uncompiled, and so with other bits.
import_module("torch._dynamo").config.fail_on_recompile_limit_hit = True

if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # else these would start CUDA, which no fork survives
    for name in "peft", "torchmetrics", "transformers.models.llama.modeling_llama", "torch._inductor.compile_fx":
        import_module(name)
    # For the keys of its cache, the compiler hashes the files of PyTorch and of Triton.
    codecache = import_module("torch._inductor.codecache")
    codecache.torch_key()
    codecache.CacheBase.get_system()

gc.freeze()  # or each full collection takes a second, and copies the pages that a rank shares with the server
gc.enable()
