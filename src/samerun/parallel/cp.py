"""`cp=N`: each row is cut into N parts, for ranks that all read the same samples. text/row_parts.py does the cutting.

Every rank computes the whole rows' loss, and starts its backward pass from an N-th of it. So the sum of their gradients
is right, also for a term that does not come from the tokens, such as a penalty on the weights.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from samerun.device.caveats import Caveat, CaveatKind
from samerun.errors import InputError, listing
from samerun.hf.cutting import attention_dropout_setting, draw_for_whole_rows
from samerun.hf.probing import probe_cutting
from samerun.model.build import Model
from samerun.text.row_parts import Cut, cutting


class RowCutting:
    def __init__(self, model: Model, index: int, count: int, group: Any) -> None:
        module: Any = model.module
        if not hasattr(module, "samerun_obstacles"):
            raise InputError(
                "layout has cp, which must know how a model's tokens see each other. It knows that for the models of "
                "the task language-model.\nUse that task, or fsdp or tp.",
                "layout",
            )
        if obstacle := module.samerun_obstacles.get("cp"):
            raise InputError(f"layout has cp, but {obstacle}.", "layout")
        self._cut = Cut(index, count, group)
        model.forwards.scope = partial(cutting, self._cut)
        self.caveats: list[Caveat] = []
        if abilities := getattr(module, "samerun_abilities", None):
            if obstacle := probe_cutting(module):
                raise InputError(f"layout has cp, but this model's rows cannot be cut: {obstacle}.", "layout")
            draw_for_whole_rows(module, model.forwards)
            if kinds := abilities.packing.restarted_kinds:
                text = f"Under cp every rank runs {listing(kinds)} on whole rows, so those layers are no faster."
                self.caveats.append(Caveat(CaveatKind.COST, text))
            if rate := attention_dropout_setting(module):
                text = (
                    f"With attention dropout, each rank of cp computes all of attention. Set model_config.{rate} to 0."
                )
                self.caveats.append(Caveat(CaveatKind.COST, text))

    def gathered(self) -> AbstractContextManager[None]:
        """With whole rows, so that a rank can compute a loss by itself."""
        return cutting(None)

    def require_use(self) -> None:
        """After a forward."""
        if not self._cut.is_used:
            raise InputError(
                "layout has cp, but the loss runs the model on whole rows, so every rank would do all the work.\n"
                "Call the task's own loss from yours, or use fsdp.",
                "layout",
            )
