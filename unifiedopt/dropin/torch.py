"""`torch.optim` on our engines: `import unifiedopt.dropin.torch as optim`.

Each class takes torch's arguments and, by keyword, every option of the unifiedopt optimizer behind it.
"""

import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim import *  # noqa: F403  (LBFGS, the base class and the submodules are torch's own)

from unifiedopt import rules
from unifiedopt.adapters import registry
from unifiedopt.errors import InvalidTypeError
from unifiedopt.interop.takeover.authors import AUTHORS
from unifiedopt.interop.takeover.natives import TORCH
from unifiedopt.interop.takeover.spelling import Native

_interop = registry.load("torch").interop
assert _interop
_bridge = _interop.bridge
_OURS = rules.Momentum, rules.Ftrl, rules.Lamb, rules.LARS, rules.Lion
_AVERAGING = {"weight_decay": 0.0, "warmup_steps": 0, "r": 0.0, "weight_lr_power": 2.0, "foreach": True}
_SIGNATURES: dict[str, dict[str, Any]] = {
    "AdamWScheduleFree": {"lr": 0.0025, "betas": (0.9, 0.999), "eps": 1e-8, **_AVERAGING},
    "SGDScheduleFree": {"lr": 1.0, "momentum": 0.9, **_AVERAGING},
    "Prodigy": {
        "lr": 1.0, "betas": (0.9, 0.999), "beta3": None, "eps": 1e-8, "weight_decay": 0.0, "decouple": True,
        "use_bias_correction": False, "safeguard_warmup": False, "d0": 1e-6, "d_coef": 1.0, "growth_rate": math.inf,
        "fsdp_in_use": False, "slice_p": 1,
    },
    "SOAP": {
        "lr": 3e-3, "betas": (0.95, 0.95), "shampoo_beta": -1.0, "eps": 1e-8, "weight_decay": 0.01,
        "precondition_frequency": 10, "max_precond_dim": 10000, "merge_dims": False, "precondition_1d": False,
        "normalize_grads": False, "data_format": "channels_first", "correct_bias": True,
    },
    "AdEMAMix": {
        "lr": 1e-3, "betas": (0.9, 0.999, 0.9999), "alpha": 2.0, "beta3_warmup": None, "alpha_warmup": None,
        "eps": 1e-8, "weight_decay": 0.0,
    },
}  # fmt: skip
"""The arguments of the authors' classes in their order, with their defaults."""

__all__ = [*torch.optim.__all__, *(rule.__name__ for rule in _OURS), *_SIGNATURES]


class _DropIn(_bridge.UnifiedOptimizer):  # type: ignore[misc, name-defined]
    _native: ClassVar[Native]
    _theirs: ClassVar[type | None]
    _signature: ClassVar[inspect.Signature]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._theirs and cls.__module__ == __name__:
            own = {name: value for name, value in kwargs.items() if name in cls._signature.parameters}
            if cls._signature.bind_partial(*args, **own).arguments.get("differentiable"):
                return cls._theirs(*args, **kwargs)
        return super().__new__(cls)

    def _start(self, *args: Any, **kwargs: Any) -> None:
        native, rule = self._native, self._native.rule
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in self._signature.parameters}
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        arguments = dict(call.arguments)
        params = _listed(arguments.pop("params")) if self._theirs else arguments.pop("params")
        for key in arguments.keys() & native.arguments.keys() - {"decoupled_weight_decay"}:
            if twice := options.keys() & native.arguments[key].options:
                raise InvalidTypeError(f"here {min(twice)} is written {key}")
        if callable(arguments["lr"]):
            options["learning_rate"] = arguments.pop("lr")
        if self._theirs:  # it checks the arguments as torch does, with torch's errors
            defaults = self._theirs(_for_torch(params), **arguments).defaults
            arguments = {name: value for name, value in defaults.items() if name != "lr" or "lr" in arguments}
            options.setdefault("like", "torch")
            options = ({"ema_covers": "model"} if options.get("ema_decay") is not None else {}) | options
        same_name = {name: arguments[name] for name in arguments.keys() & rule.options.keys() - native.spelled.keys()}
        settings = rule(**same_name | native.read(arguments | {"differentiable": False}) | options)
        _bridge.UnifiedOptimizer.__init__(self, params, settings, _bridge.DropIn(native.name, arguments))
        if native.name == "Adagrad":  # torch's has its state from the start
            self.make_state()


def _listed(params: Any) -> Any:
    """The parameters are read twice, and a generator can be read only once."""
    if isinstance(params, torch.nn.Module | torch.Tensor | Mapping):
        return params
    groups = list(params)
    for group in groups:
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return groups


def _for_torch(params: Any) -> Any:
    """A copy that torch may write to, without the models and mappings that only we take."""
    if isinstance(params, torch.nn.Module | Mapping):
        return list(params.values() if isinstance(params, Mapping) else params.parameters())
    if not isinstance(params, list):
        return params
    return [one | {"params": _for_torch(one["params"])} if isinstance(one, dict) else one for one in params]


def _like_torchs(native: Native) -> type:
    theirs = getattr(torch.optim, native.name)

    @functools.wraps(theirs.__init__)
    def __init__(self: _DropIn, *args: Any, **kwargs: Any) -> None:
        self._start(*args, **kwargs)

    members = {"_native": native, "_theirs": theirs, "_signature": inspect.signature(theirs), "__init__": __init__}
    parent = globals()["Adam"] if native.name == "AdamW" and issubclass(theirs, torch.optim.Adam) else _DropIn
    return type(native.name, (parent, theirs), members | {"__module__": __name__, "__doc__": theirs.__doc__})


def _of_our_rule(rule: type[Any]) -> type:
    values = rule.resolved({})
    defaults = {key: argument.write(values) for key, argument in _bridge.main_arguments(rule).items()}
    native = Native("torch", rule.__name__, rule.__name__.lower(), _bridge.native_of(rule).spelled)
    return _with_signature(native, {"lr": values["learning_rate"], **defaults})


def _with_signature(native: Native, defaults: Mapping[str, Any]) -> type:
    def __init__(self: _DropIn, *args: Any, **kwargs: Any) -> None:
        self._start(*args, **kwargs)

    def parameter(name: str, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
        kind: Any = type(default) if isinstance(default, float | int | str) else inspect.Parameter.empty
        if isinstance(default, tuple):  # Lightning's CLI parses by these
            kind = GenericAlias(tuple, (float,) * len(default))
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)

    signature = inspect.Signature([parameter("params"), *(parameter(*item) for item in defaults.items())])
    __init__.__signature__ = signature.replace(parameters=[parameter("self"), *signature.parameters.values()])  # type: ignore[attr-defined]
    members = {"_native": native, "_theirs": None, "_signature": signature, "__init__": __init__}
    return type(native.name, (_DropIn,), members | {"__module__": __name__, "__doc__": native.rule.__doc__})


if TYPE_CHECKING:
    Momentum: Any
    Ftrl: Any
    Lamb: Any
    LARS: Any
    Lion: Any
    AdamWScheduleFree: Any
    SGDScheduleFree: Any
    Prodigy: Any
    SOAP: Any
    AdEMAMix: Any
else:
    # An older torch lacks some classes, such as Muon.
    globals().update((n.name, _like_torchs(n)) for n in TORCH if hasattr(torch.optim, n.name))
    globals().update({rule.__name__: _of_our_rule(rule) for rule in _OURS})
    globals().update({native.name: _with_signature(native, _SIGNATURES[native.name]) for native in AUTHORS})
    sys.modules.update({f"{__name__}.{name}": getattr(torch.optim, name) for name in ("lr_scheduler", "swa_utils")})
