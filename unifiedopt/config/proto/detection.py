"""The Object Detection API's `train_config`, as an optimizer."""

from typing import Any

from unifiedopt.config.garden.rates import with_time_decay
from unifiedopt.config.names import EVERY_NAME, tensorflow_patterns
from unifiedopt.config.proto.fields import DETECTION_TRAINING
from unifiedopt.config.proto.messages import chosen, training_section
from unifiedopt.config.proto.rates import as_stored, read_rate
from unifiedopt.config.reading import Reading, Request, planned_steps
from unifiedopt.config.section import Section
from unifiedopt.config.syntax.document import Node
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import Adam, Momentum, RMSprop


def read(training: Node, request: Request) -> Reading:
    train = training_section(training, DETECTION_TRAINING, request.record)
    block = train.section("optimizer")
    kind, section = chosen(block, "an optimizer")
    builder = request.like
    if builder not in ("tf1", "tf2"):
        # The TF2 builder hands `decay` to Keras, where it shrinks the rate; no published recipe means that.
        builder = "tf1" if kind == "rms_prop_optimizer" else "tf2"
        request.record.notes.append(f'read as like="{builder}", since the file does not say which builder it is for')
    rule, options = _rule(kind, section, builder)
    if block["use_moving_average"]:
        options["ema_decay"] = as_stored(block["moving_average_decay"])
        options |= {"ema_warmup": True, "ema_init": "zero"} if builder == "tf2" else {}
    if (limit := train["gradient_clipping_by_norm"]) > 0:
        options["global_clip_norm"] = limit
    if groups := _freezing(train, builder, request):
        options["groups"] = groups
    if train["bias_grad_multiplier"] > 0:
        train.warn("bias_grad_multiplier", "has no effect: only upstream's legacy trainer reads it")
    optimizer = section.build(rule, **options, like=builder)
    steps = planned_steps(training, "num_steps", "numSteps")
    return Reading(f"Object Detection API ({builder.upper()})", [kind], optimizer, request.record, steps)


def _rule(kind: str, section: Section, builder: str) -> tuple[type[Optimizer], dict[str, Any]]:
    options = {"learning_rate": read_rate(section, easyrec=False)}
    if kind == "adam_optimizer":
        return Adam, options | {"epsilon": section["epsilon"]}
    options["momentum"] = section["momentum_optimizer_value"]
    if kind == "momentum_optimizer":
        return Momentum, options
    options["epsilon"] = section["epsilon"]
    if builder == "tf1":
        return RMSprop, options | {"rho": section["decay"]}
    section.note("decay", "divides the rate by 1 + decay·step under the TF2 builder, and rho is 0.9")
    options["learning_rate"] = with_time_decay(section, options["learning_rate"])
    return RMSprop, options


def _freezing(train: Section, builder: str, request: Request) -> list[Group]:
    names = ("freeze_variables", "update_trainable_variables")
    frozen, allowed = (tuple(tensorflow_patterns(train[name])) for name in names)
    if "frozen" in request.options:
        return request.frozen_groups()
    if builder == "tf2":
        for name in names:
            if name in train:
                train.warn(name, 'has no effect under the TF2 builder; pass frozen= or like="tf1" to freeze')
        return []
    groups = request.frozen_groups(frozen)
    return [*groups, Group(allowed), Group(EVERY_NAME, frozen=True)] if allowed else groups
