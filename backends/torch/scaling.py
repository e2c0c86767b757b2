"""Telling `GradScaler` whether it may leave the unscaling, and the skipping, to the bridge's own pass."""

import sys
from typing import Any

LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


class TakesScale:
    """`_step_supports_amp_scaling`. False wherever other code counts on the scaler to do that work itself."""

    def __get__(self, optimizer: Any, owner: type) -> bool:
        if optimizer is None:
            return True
        caller = sys._getframe(1)
        while caller.f_code.co_name in ("__getattr__", "__getattribute__") and caller.f_back:
            caller = caller.f_back
        # Lightning would refuse to clip. Told no, it unscales first, and the scaler still hands over its flag.
        if caller.f_globals.get("__name__", "").startswith(LIGHTNING):
            return False
        # The scale would be set on a wrapper that forwards this attribute, and never get here.
        if caller.f_code.co_name == "step" and caller.f_locals.get("optimizer", optimizer) is not optimizer:
            return False
        return optimizer._steps_alone()  # type: ignore[no-any-return]
