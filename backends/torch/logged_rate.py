"""Showing loggers the real rate, where a torch scheduler multiplies one of our schedules.

Some schedulers compute the next "lr" from the last, so that key must stay the scheduler's own part. Loggers read the
same key, and can be told from a scheduler at work only by the function that reads. If one is renamed, it gets the
scheduler's part again; training never depends on this.
"""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from unifiedopt.errors import UnsupportedError

LOGGERS = {("lr_scheduler", "step"), ("lr_scheduler", "_update_lr"), ("lr_monitor", "_extract_lr")}
"""Modules and functions: where torch sets what `get_last_lr` returns, and Lightning's `LearningRateMonitor`."""
PACKAGES = ("torch.optim.", "lightning.", "pytorch_lightning.")
HELPERS = ("<listcomp>", "_param_groups_val_list")


class ScheduledGroup(dict[str, Any]):
    real_rate: Callable[[], float] | None = None
    owner: Any = None
    """The `ParamGroups`, which must act on a read or a write if no step on the host comes in between."""
    numbers: Collection[str] = ()
    """The keys that show state, and so cannot be set."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        for key in self.numbers:
            if key in changes and key in self and changes[key] != (old := self[key]) and old == old:
                raise UnsupportedError(f"a param group only shows {key!r}, which is a part of the optimizer's state")
        if self.owner and self.owner.is_watched:
            self.owner.write(self, changes)
        else:
            super().update(changes)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.numbers and key in self else super().get(key, default)

    def __getitem__(self, key: str) -> Any:
        if key == "lr" and self.owner:
            self.owner.refresh()
        elif key in self.numbers:
            self.owner.show_numbers()
        value = super().__getitem__(key)
        if key == "lr" and self.real_rate and type(value) is float and _is_logger(sys._getframe(1)):
            return self.real_rate()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _is_logger(frame: FrameType) -> bool:
    while frame.f_code.co_name in HELPERS and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.startswith(PACKAGES) and (module.rpartition(".")[2], frame.f_code.co_name) in LOGGERS
