"""Options and state as torch spells them. The names are those of `natives.TORCH`, which take-over reads too."""

import copy
import difflib
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from unifiedopt.adapters.layout import Matrix
from unifiedopt.adapters.math import HOST
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.takeover import authors
from unifiedopt.interop.takeover.natives import DECOUPLED, TORCH
from unifiedopt.interop.takeover.spelling import Argument, Native, renamed, several
from unifiedopt.optimizer import RULES, Optimizer
from unifiedopt.options import OTHER_SPELLINGS, flag, positional_options
from unifiedopt.rates import Rate
from unifiedopt.shared_options import SharedOptions

ParamGroup = dict[str, Any]

KERNEL_KEYS = ("foreach", "fused", "capturable")
"""They choose among torch's kernels. Ours is always fused, and can always be captured."""
REFUSED = {
    "differentiable": "the step is not differentiable; the drop-in gives torch's own if its constructor gets this",
    "frozen": "give the optimizer a frozen uo.Group, or leave these weights out",
}
AUX_ADAM_KEYS = "use_muon", "betas"
"""Those of the groups of MuonWithAuxAdam, the class of Muon's authors. torch's own Muon has neither."""
EVERY_WEIGHT = ("",)
TORCH_STATE = frozenset(name for native in TORCH for name in native.slots)


def native_of(rule: type[Optimizer]) -> Native:
    """torch's class for this rule or, where it has none, its usual names for the options that the rule has."""
    for native in (native for base in rule.__mro__ for native in TORCH if native.rule is base):
        return native
    usual = native_of(RULES["adam"])
    shared = ("lr", "betas", "eps", "weight_decay", "maximize")
    spelled = {key: usual.spelled[key] for key in shared if rule.options.keys() >= set(usual.arguments[key].options)}
    return Native("torch", rule.__name__, rule.__name__.lower(), spelled)


def main_arguments(rule: type[Optimizer]) -> dict[str, Argument]:
    """The keys besides "lr" that each param group of this rule has, in the order of the rule's arguments."""
    by_option = {option: pair for pair in native_of(rule).arguments.items() for option in pair[1].options}
    names = dict.fromkeys([*positional_options(rule), "weight_decay"])
    return dict(by_option.get(name, (name, renamed(name))) for name in names if name != "learning_rate")


class DropIn(NamedTuple):
    """What makes a bridge look like one of torch's own classes."""

    name: str
    defaults: ParamGroup

    @property
    def native(self) -> Native | None:
        return next((native for native in (*TORCH, *authors.AUTHORS) if native.name == self.name), None)


class Base:
    """What the optimizer's own settings give one of its groups, and how a param group changes that."""

    _has_adams_rate = False

    def __init__(self, rule: type[Optimizer], values: dict[str, Any], rate: Rate, place: int, drop_in: DropIn | None):
        self.rule, self.values, self.rate, self.place = rule, values, rate, place
        self._spelled = drop_in.defaults if drop_in else {}
        own = drop_in and drop_in.native
        self.native = own if own and own.rule is rule else native_of(rule)
        main, theirs = main_arguments(rule), self.native.arguments | DECOUPLED
        self._respelled = {option: key for key, one in main.items() for option in one.options if option != key}
        self._respelled |= {"learning_rate": "lr", "learning_rate_multiplier": "lr"}
        ours = {name: renamed(name) for name in values if name not in self._respelled}
        self.arguments = ours | {key: argument for key, argument in theirs.items() if key != "lr"}
        self.keys = [key for key in (self._spelled if own else main) if key in self.arguments]
        self.has_aux_adam = "adam_weights" in values and not drop_in
        if self.has_aux_adam:
            self.arguments |= dict(zip(AUX_ADAM_KEYS, (_use_muon({}), several("adam_beta_1", "adam_beta_2"))))

    def of(self, group: ParamGroup) -> "Base":
        """Where `use_muon` is False, the rate, `eps` and `weight_decay` are those of AdamW."""
        if not self.has_aux_adam or flag("use_muon", group.get("use_muon", True)):
            return self
        adam, values = copy.copy(self), self.values
        adam.keys.append("betas")
        adam.arguments["eps"] = renamed("adam_epsilon")
        if values["adam_weight_decay"] is not None:
            adam.arguments["weight_decay"] = renamed("adam_weight_decay")
        if "adam_rate_multiplier" not in group:
            adam.arguments["use_muon"] = _use_muon({"adam_rate_multiplier": 1.0})
            adam._has_adams_rate = True
        return adam

    def share(self, name: str, matrix: Matrix | None) -> float:
        """Of the optimizer's rate, for a param group that has none of its own, and starts with this weight."""
        if not self._has_adams_rate:
            return 1.0
        route = self.rule.route(name, matrix, self.values | {"adam_weights": EVERY_WEIGHT})
        return float(self.rule.rate(HOST, SimpleNamespace(**self.values | route, lr=1.0, shape=())))

    def __reduce__(self) -> tuple[Any, ...]:
        return Base, (
            self.rule,
            self.values,
            self.rate,
            self.place,
            DropIn(self.native.name, self._spelled) if self._spelled else None,
        )

    def shown(self) -> ParamGroup:
        """The keys besides "lr" that every param group has."""
        fixed = *KERNEL_KEYS, "differentiable", *(self.native.only if self.native in authors.AUTHORS else ())
        shown = {key: value for key, value in self._spelled.items() if key in fixed}
        for key in self.keys:
            argument = self.arguments[key]
            if key in self._spelled and argument.read(plain(self._spelled[key])).items() <= self.values.items():
                shown[key] = self._spelled[key]  # the very object, which may be a tensor that the user changes
            elif key != "decoupled_weight_decay" or self.values["weight_decay_mode"] in ("l2", "decoupled"):
                shown[key] = argument.write(self.values)
        return shown

    def changes(self, group: ParamGroup) -> dict[str, Any]:
        """The options that `group` sets differently."""
        options: dict[str, Any] = {}
        if self.native in authors.AUTHORS:
            self.native.check(group)
        for key, value in group.items():
            if key in REFUSED and value:
                raise UnsupportedError(f"a param group has {key}={value!r}; {REFUSED[key]}")
            if key in self._respelled:
                raise InvalidTypeError(f"in a param group, {key} is written {self._respelled[key]}")
            if argument := self.arguments.get(key):
                try:
                    read = argument.read(plain(value))
                except (LookupError, TypeError, ValueError):
                    raise InvalidValueError(f"{key} must give {', '.join(argument.options)}; got {value!r}") from None
                options |= {name: one for name, one in read.items() if one != self.values[name]}
        return options

    def stray(self, key: Any, value: Any) -> str | None:
        """Why a key that this rule does not read is refused. Schedulers and wrappers keep keys of their own."""
        if not isinstance(key, str) or key in self.arguments or key in ("lr", *KERNEL_KEYS, *REFUSED, *self._respelled):
            return None
        if key in authors.PROGRESS and any(self.rule is native.rule for native in authors.PACKAGED):
            return None
        problem = f"a param group has {key}={value!r}, which {self.rule.__name__} does not read"
        if key == "use_muon" or (key in _option_names() and plain(value) not in (0, None)):
            return problem + "; uo.Muon().as_torch does" * (key in AUX_ADAM_KEYS and "adam_weights" in self.values)
        near = difflib.get_close_matches(key, self.arguments, 1, 0.88)
        return f"{problem}; use {near[0]}" if near and key not in _option_names() else None

    def torchs_formula(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options in which the rule departs from torch's class by default, at their values in torch."""
        spelled = {option for argument in self.native.arguments.values() for option in argument.options}
        own = self.values.keys() - SharedOptions.options.keys() - spelled - given.keys()
        theirs = self.native.defaults() if self.native in TORCH else {}
        return {name: theirs[name] for name in own & theirs.keys() if theirs[name] != self.values[name]}


def _use_muon(for_adam: dict[str, Any]) -> Argument:
    def read(value: bool) -> dict[str, Any]:
        return {"matrix_weights": EVERY_WEIGHT} if value else {"adam_weights": EVERY_WEIGHT, **for_adam}

    return Argument(("matrix_weights", "adam_weights"), read, lambda ours: ours["adam_weights"] != EVERY_WEIGHT)


@functools.cache
def _option_names() -> frozenset[str]:
    ours = (name for rule in RULES.values() for name in rule.options)
    return frozenset([*ours, *OTHER_SPELLINGS, *(key for native in TORCH for key in native.spelled)])


def plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def in_our_names(native: Native, state: Mapping[str, Any], weight: Any) -> dict[str, Any]:
    """The state that one of torch's optimizers keeps for a weight."""
    own = {native.slots.get(key, key): value for key, value in state.items() if value is not None}
    if native.name == "ASGD":
        own.pop("mu", None)  # it follows from the count
        if "eta" in own and not getattr(own["eta"], "ndim", 0):
            rate = float(own["eta"].real) * (1 + 1j if weight.is_complex() else 1)
            own["eta"] = torch.full_like(weight, rate, dtype=torch.promote_types(weight.dtype, torch.float32))
    return own


def with_group_state(
    native: Native, state: Mapping[str, Any], groups: list[ParamGroup], group: ParamGroup, weight: Any
) -> dict[str, Any]:
    """A weight's state with the part that `schedulefree` and `prodigyopt` keep in its group. Ours has that already."""
    if not (state and native in authors.PACKAGED) or "points" in state or "d" in state:
        return dict(state)
    if "k" not in group or not state.keys() <= {"step", *native.slots}:
        raise InvalidValueError(f"this state is not that of {native.path}: a weight has {sorted(state)}")
    native.check(group)
    authors.check_groups(native, groups)
    state = {"step": group["k"], **state, **authors.running_of(native, group)}
    if native is authors.PRODIGY:  # it flattens two slots, has a scalar for a start at 0, and no momentum if β₁ is 0
        zeros = torch.zeros_like(state["exp_avg_sq"])
        flat = {name: state[name] for name in ("s", "p0")}
        state = {"exp_avg": zeros, **state} | {n: a.reshape(weight.shape) if a.ndim else zeros for n, a in flat.items()}
    return state


def in_torchs_names(native: Native, state: Mapping[str, Any], values: Mapping[str, Any], rate: float) -> dict[str, Any]:
    """The inverse of `in_our_names`, with numbers where torch has scalar tensors."""
    names = {ours: key for key, ours in native.slots.items()}
    theirs = {names.get(name, name): value for name, value in state.items()}
    if native.name == "ASGD":
        rates = getattr(state.get("eta"), "_local_tensor", state.get("eta"))
        latest = float(rates.real.max()) if rates is not None and rates.numel() else -1.0
        theirs |= {"eta": rate if latest < 0 else latest, "mu": 1 / max(1, state["step"] - values["t0"])}
    return theirs
