"""`as_paddle`: a `paddle.optimizer.Optimizer` whose step is ours."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler

from unifiedopt.adapters import registry
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.link import (
    TRAINING_WEIGHT,
    Link,
    Section,
    follows_rate,
    model_behind,
    override_all,
    scale_to,
    unchanged_rate,
)
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import NON_NEGATIVE, one_of
from unifiedopt.patterns import Names
from unifiedopt.rates import check_rate_value
from unifiedopt.step.modes import MODES, TRAINING
from unifiedopt.step.recipes import NO_ORIGIN
from unifiedopt.weights.tree import flatten, without_wrappers

from .adapter import PRIVATE, WRAPPERS, main_gradient

SPELLINGS = {"beta1": "beta_1", "beta2": "beta_2", "use_nesterov": "nesterov"}
PLAIN = "unifiedopt"
"""The key of all that is no tensor in a state dict."""
RATE_KEYS = ("rate", "factor_on_schedule")
"""The key in it for what `set_lr` has set, beside a constant rate and beside a schedule."""
STATISTIC = "statistic."
"""The start of the key of a running statistic's moving average."""
_gradients_of = attempt(PRIVATE, lambda: paddle.base.core.eager.get_all_grads) or (lambda ws: [w.grad for w in ws])


class UnifiedOptimizer(paddle.optimizer.Optimizer):  # type: ignore[misc]
    def __init__(self, params: Any, optimizer: Optimizer) -> None:
        self._link = Link(optimizer, registry.load("paddle"))
        weights, self._names, self._group_options, self._link.sources = _read(params)
        registry.load("paddle").models.resolve(weights)
        self._link.models += flatten(params).owners if isinstance(params, paddle.nn.Layer) else []
        self._source: Any = None
        self._rate: Any = None
        """What Paddle sets: a scheduler, a rate or, under one of our schedules, a factor on it."""
        self._applied: float | None = None
        self._weights = weights
        with self._link.enrolling():
            self._link.enrol(weights, self._names)
            self._link.learn(weights)
            self._lay_over()
        if self._link.follower:
            layers, self._link.follower.is_eager = self._link.known_models(), paddle.in_dynamic_mode
            self._link.follower.follow(map(_unwrapped, layers), layers)
        rate = self._rate
        super().__init__(self.get_lr(), weights)
        self._rate = rate

    @property
    def unified(self) -> Optimizer:
        """The unifiedopt optimizer that makes the steps and holds the state."""
        return self._link.optimizer

    def train(self) -> None:
        """Give the model the weights that a schedule-free rule trains. With other rules there is nothing to do."""
        if self._link.follower:
            self._link.follower.train()

    def eval(self) -> None:
        """Give the model the weights that a schedule-free rule is evaluated and saved with, until `train`."""
        if self._link.follower:
            self._link.follower.modes.evaluate()

    # The step

    def step(self) -> None:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("the step cannot be part of a static Paddle graph; call it outside to_static")
        gradients = _gradients_of(self._weights)
        self._apply([main_gradient(weight) if g is None else g for weight, g in zip(self._weights, gradients)])

    def apply_gradients(self, params_grads: list[tuple[Tensor, Tensor]]) -> None:
        """`minimize`, and through it `paddle.Model.fit`, arrive here."""
        given = {id(weight): gradient for weight, gradient in params_grads}
        if not given.keys() <= set(map(id, self._weights)):
            raise InvalidValueError("got a gradient for a weight that was not passed to as_paddle")
        self._apply([given.get(id(weight)) for weight in self._weights])

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        self.apply_gradients(params_grads)

    def _apply(self, gradients: list[Any]) -> None:
        if self._grad_clip is not None or self.regularization is not None:
            raise UnsupportedError("set clipping and weight decay on the unifiedopt optimizer, not on its bridge")
        if self._auxiliary_vars.get("found_inf"):  # from a GradScaler
            return
        self.sync()
        if follower := self._link.follower:
            follower.before_step()
        self._link.stepper.apply(self._tree, gradients)
        if follower:
            follower.after_step(self._weights, gradients)

    # Groups and rates

    def sync(self) -> None:
        if not self._link.is_current:
            self._lay_over()
        rate = self._rate if type(self._rate) is float else self._rate()
        if rate != self._applied:
            rate, recipes = check_rate_value("the learning rate", rate), self._link.stepper.recipes
            if callable(self._source):
                override_all(recipes, None, rate, self._follows)
            else:  # groups with a rate of their own move in proportion
                override_all(recipes, rate, rate / self._source if self._source else 1.0, self._follows)
            self._applied = rate

    def _lay_over(self) -> None:
        link, optimizer = self._link, self._link.optimizer
        members: dict[tuple[int, str], tuple[set[str], dict[str, Any]]] = {}
        for entry, given in zip(link.enrol(self._weights, self._names), self._group_options):
            place = link.place(entry)
            options = _options(link, place, entry.name, entry.weight, given)
            members.setdefault((place, repr(options)), (set(), options))[0].add(link.name(entry))
        sections = [Section(Names(names), place, own) for (place, _), (names, own) in members.items()]
        if optimizer.learning_rate != self._source or link.stepper.recipes.was_loaded_from_trainer:
            is_scheduler = isinstance(self._rate, LRScheduler) and link.stepper.recipes.was_loaded_from_trainer
            self._source, self._rate = (
                optimizer.learning_rate,
                self._rate if is_scheduler else unchanged_rate(optimizer),
            )
        link.lay_over(sections, self)
        self._tree = link.tree(self._weights)
        places = [*(section.place for section in sections), *range(len(optimizer.groups) + 1)]
        self._follows = [follows_rate(link.group(place), optimizer) for place in places]
        self._applied = None

    @property
    def _learning_rate(self) -> Any:
        """Paddle's callbacks read and write this."""
        if not self._link.is_current:
            self._lay_over()
        return self._scheduled_rate() * self._rate if callable(self._source) else self._rate

    @_learning_rate.setter
    def _learning_rate(self, value: Any) -> None:
        if not self._link.is_current:
            self._lay_over()
        if not callable(self._source):
            self._rate = value if isinstance(value, LRScheduler) else check_rate_value("the learning rate", value)
        elif isinstance(value, LRScheduler):
            raise UnsupportedError("this optimizer has a schedule already; give it a number to use Paddle's scheduler")
        else:
            self._rate = scale_to(value, self._scheduled_rate(), self._rate)

    def _scheduled_rate(self) -> float:
        return self._link.rate_now(len(self.unified.groups), self._tree.names[0])

    def get_lr(self) -> float:
        rate = self._learning_rate
        return float(rate() if callable(rate) else rate)

    # State

    def state_dict(self) -> dict[str, Any]:
        """Keyed by position, as in "3.m": Paddle's own names of weights change from one build to the next."""
        link = self._link
        link.stepper.check_whole()
        if link.backend.memory:
            link.backend.memory.lends_slots = True
        # paddle.save takes this for a state dict only if all its values are tensors or dicts.
        plain: dict[str, Any] = {"counters": list(link.counters()), "layout": self._layout()}
        state: dict[str, Any] = {PLAIN: plain}
        entries, values = link.enrol(self._weights, self._names), dict[Any, Tensor]()
        if link.follower:
            plain["mode"], values = link.follower.saved()
        if any(map(any, routes := link.routes(entries))):
            plain["routes"] = routes
        for position, entry in enumerate(entries):
            for name, value in (
                link.as_dict(entry) | ({TRAINING_WEIGHT: values[entry]} if entry in values else {})
            ).items():
                (state if isinstance(value, paddle.Tensor) else plain)[f"{position}.{name}"] = value
        state |= {STATISTIC + name: average for name, average in link.statistics(self._tree).items()}
        if isinstance(scheduler := self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = scheduler.state_dict()
        elif self._rate != (1.0 if callable(self._source) else self._source):
            plain[RATE_KEYS[callable(self._source)]] = self._rate
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        link, scheduler = self._link, self._learning_rate
        if PLAIN not in state_dict:
            raise InvalidValueError(
                "this state dict was not written by as_paddle; to go on from one of Paddle's own optimizers, "
                "load it into that, and use uo.from_native"
            )
        state_dict = {**state_dict, **state_dict[PLAIN]}
        if state_dict.get("layout") != self._layout():
            raise InvalidValueError(f"the state dict is of {state_dict.get('layout')}, and this is {self._layout()}")
        if isinstance(scheduler, LRScheduler) != ("LR_Scheduler" in state_dict):
            raise InvalidValueError("either both the state dict and this optimizer have a scheduler, or neither")
        if RATE_KEYS[not callable(self._source)] in state_dict:
            raise InvalidValueError("either both the state dict and this optimizer have a schedule, or neither")
        rate = state_dict.get(RATE_KEYS[callable(self._source)])
        rate = self._rate if rate is None else check_rate_value("the saved learning rate", rate)
        counters = link.progress(state_dict["counters"])
        states: dict[str, dict[str, Any]] = {}
        for key, value in state_dict.items():
            position, _, name = key.partition(".")
            tensor = link.backend.tensor(value) if isinstance(value, np.ndarray) else value
            states.setdefault(position, {})[name] = tensor
        entries = link.enrol(self._weights, self._names)
        own = {entry: states.get(str(position), {}) for position, entry in enumerate(entries)}
        values = {entry: state.pop(TRAINING_WEIGHT, None) for entry, state in own.items()}
        routes = dict(zip(entries, state_dict.get("routes") or [None] * len(entries)))
        with link.loading(routes, one_of(*MODES)("the saved mode", state_dict.get("mode", TRAINING)), values):
            link.restore(own | link.statistics_states(self._tree, states.get(STATISTIC[:-1], {})), counters)
        self._rate = rate
        if isinstance(scheduler, LRScheduler):
            scheduler.set_state_dict(state_dict["LR_Scheduler"])

    load_state_dict = set_state_dict

    def _layout(self) -> str:
        return f"{type(self.unified).__name__} over {len(self._weights)} weights"


def _read(params: Any) -> tuple[list[Tensor], list[str], list[Mapping[str, Any]], list[Any]]:
    """The weights, their names, the options of each one's group, and the layers that they are known to come from."""
    if isinstance(params, paddle.Tensor) or not isinstance(params, paddle.nn.Layer | Iterable):
        raise InvalidTypeError(
            f"params must be a layer, or an iterable of parameters or of groups; got {type(params).__name__}"
        )
    sources = [] if (layer := model_behind(params, paddle.nn.Layer)) is None else [layer]
    items = params if isinstance(params, paddle.nn.Layer | Mapping) else list(params)
    grouped = isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
    weights: list[Tensor] = []
    names: list[str] = []
    options: list[Mapping[str, Any]] = []
    for group in items if grouped else [{"params": items}]:
        if "params" not in group:
            raise InvalidValueError(f"a group of parameters needs the key 'params', got {list(group)}")
        source = group["params"]
        sources += [] if (layer := model_behind(source, paddle.nn.Layer)) is None else [layer]
        tree = flatten(iter(source) if isinstance(source, list) else source)  # an iterator may yield (name, weight)
        sources += [] if isinstance(params, paddle.nn.Layer) else [layer for _, layer in tree.owners]
        if not set(map(id, weights)).isdisjoint(map(id, tree.leaves)):
            raise InvalidValueError("some parameters appear in more than one parameter group")
        positional = isinstance(tree.source, list | tuple | paddle.Tensor)
        names += [
            str(len(weights) + position) if positional else without_wrappers(name, WRAPPERS)
            for position, name in enumerate(tree.names)
        ]
        weights += tree.leaves
        options += [{key: value for key, value in group.items() if key not in ("params", "name")}] * len(tree.leaves)
    return weights, names, options, sources


def _unwrapped(layer: Any) -> Any:
    return next((inner for name, inner in layer.named_children() if name in WRAPPERS), layer)


def _options(link: Link, place: int, name: str, weight: Tensor, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a weight's group and its `ParamAttr` set. In Paddle their learning_rate is a multiplier."""
    group = link.group(place)
    values = group.resolve(link.optimizer)[1]
    options = {SPELLINGS.get(key, key): value for key, value in given.items() if value is not None}
    if "lazy_mode" in options:  # unlike `lazy`, it leaves dense gradients alone
        options["sparse_update"] = "lazy" if options.pop("lazy_mode") else "dense"
    own = (getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    multiplier = NON_NEGATIVE("a group's learning_rate", options.pop("learning_rate", own))
    ours = options.get("learning_rate_multiplier", group.learning_rate_multiplier)
    loaded = link.stepper.recipes.origins.get(name, NO_ORIGIN).multiplier
    if multiplier != 1 and loaded and "learning_rate_multiplier" not in options:
        multiplier /= loaded  # the settings of a resumed run hold it already
    options["learning_rate_multiplier"] = multiplier * NON_NEGATIVE("learning_rate_multiplier", ours)

    regularizer = getattr(weight, "regularizer", None)
    if isinstance(options.get("weight_decay"), paddle.regularizer.WeightDecayRegularizer):
        regularizer = options.pop("weight_decay")
    if regularizer is not None and "weight_decay" not in options:
        decays_otherwise = values["weight_decay"] and values["weight_decay_mode"] != "l2"
        if not isinstance(regularizer, paddle.regularizer.L2Decay) or (decays_otherwise and regularizer._coeff):
            raise UnsupportedError(
                f"weight {name!r} has the regularizer {regularizer}, which cannot be combined with these "
                "settings; add that penalty to the loss"
            )
        if not decays_otherwise:
            options |= {"weight_decay": regularizer._coeff, "weight_decay_mode": "l2", "include_in_weight_decay": ""}
    if not getattr(weight, "need_clip", True) and not weight.stop_gradient:
        if values["global_clip_norm"] is not None:
            raise UnsupportedError(f"weight {name!r} has need_clip=False, but global_clip_norm spans all weights")
        options |= {"clip_value": None, "clip_norm": None}
    return options


def bridge(optimizer: Optimizer, params: Any) -> UnifiedOptimizer:
    return UnifiedOptimizer(params, optimizer)
