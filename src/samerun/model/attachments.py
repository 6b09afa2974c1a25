"""Sharding replaces parameter objects. What the user's code has tied to the old ones goes over to the new."""

import weakref
from functools import partial

from torch import nn

from samerun.internals.core import gradient_hooks
from samerun.model.catalog import place_of
from samerun.tensors.proxies import redirect


class Attachments:
    """Attributes, gradient hooks, and references in lists and closures."""

    def __init__(self, model: nn.Module) -> None:
        # Weakly, as fsdp moves each old parameter to the device, and must be able to free it.
        self._old = {
            name: (weakref.ref(tensor), dict(vars(tensor)), *gradient_hooks(tensor))
            for name, tensor in model.named_parameters()
        }

    def carry_over(self, model: nn.Module, redirects: bool = True) -> None:
        for name, (reference, attributes, before, after) in self._old.items():
            old, new = reference(), getattr(*place_of(model, name))
            if new is old:
                continue
            for key in attributes.keys() - vars(new).keys():
                setattr(new, key, attributes[key])
            if new.requires_grad and not new.is_meta:
                for hook in before:
                    new.register_hook(hook)
                for hook in after:
                    new.register_post_accumulate_grad_hook(hook)
            if redirects and type(old) is nn.Parameter:
                redirect(old, partial(getattr, *place_of(model, name)))
