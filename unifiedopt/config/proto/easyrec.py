"""EasyRec's `train_config`, as an optimizer."""

from typing import Any

from unifiedopt.config.names import EVERY_NAME, tensorflow_patterns
from unifiedopt.config.proto.fields import EASYREC_TRAINING
from unifiedopt.config.proto.messages import chosen, message, training_section
from unifiedopt.config.proto.rates import as_stored, read_rate
from unifiedopt.config.reading import Reading, Request, planned_steps
from unifiedopt.config.section import Section
from unifiedopt.config.syntax.document import Node
from unifiedopt.errors import InvalidTypeError
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import NON_NEGATIVE
from unifiedopt.patterns import check_patterns
from unifiedopt.rules import Adagrad, Adam, AdamW, Ftrl, Momentum, RMSprop

EMBEDDINGS = "^input_layer|/embedding_weights"
WIDE = "^input_layer(?!_1)"
MULTIPLIED = "embedding_weights(:|$)|/embedding_weights/part_"

OUR_NAMES = {
    "momentum_optimizer_value": "momentum",
    "decay": "rho",
    "beta1": "beta_1",
    "beta2": "beta_2",
    "l1_reg": "l1",
    "l2_reg": "l2",
    "l2_shrinkage_reg": "l2_shrinkage",
}
_TF1 = {"like": "tf1"}
_UNSCALED = {"weight_decay_mode": "unscaled"}
_ADAMW = _UNSCALED | {"epsilon_mode": "before_correction"}
OPTIMIZERS: dict[str, tuple[type[Optimizer], dict[str, str]]] = {
    "rms_prop_optimizer": (RMSprop, _TF1),
    "momentum_optimizer": (Momentum, _TF1),
    "momentumw_optimizer": (Momentum, _TF1 | _UNSCALED),
    "adam_optimizer": (Adam, _TF1),
    "adamw_optimizer": (AdamW, _ADAMW | {"step_counting": "shared", "sparse_update": "lazy_decay"}),
    "lazy_adam_optimizer": (Adam, _TF1 | {"sparse_update": "lazy"}),
    "adam_async_optimizer": (Adam, _TF1 | {"step_counting": "per_weight", "sparse_update": "lazy"}),
    "adam_asyncw_optimizer": (AdamW, _ADAMW | {"step_counting": "per_weight", "sparse_update": "lazy"}),
    "adagrad_optimizer": (Adagrad, _TF1),
    "ftrl_optimizer": (Ftrl, _TF1),
}


def read(pipeline: Node, training: Node, request: Request) -> Reading:
    train = training_section(training, EASYREC_TRAINING, request.record)
    blocks = train.sections("optimizer_config")
    if not blocks:
        raise train.error("optimizer_config", "needs at least one block, got none")
    kinds, optimizers = zip(*map(_optimizer, blocks))
    options = optimizers[0].given | _average(blocks, request)
    if (limit := train["gradient_clipping_by_norm"]) > 0:
        options["global_clip_norm"] = limit
    if groups := _frozen(train, len(blocks), request) + _groups(pipeline, blocks, optimizers, request):
        options["groups"] = groups
    optimizer = blocks[0].build(type(optimizers[0]), **options)
    steps = planned_steps(training, "num_steps", "numSteps")
    return Reading("EasyRec", list(kinds), optimizer, request.record, steps)


def _optimizer(block: Section) -> tuple[str, Optimizer]:
    kind, section = chosen(block, "an optimizer")
    rule, conventions = OPTIMIZERS[kind]
    rate = read_rate(section, easyrec=True)
    values = {OUR_NAMES.get(name, name): section[name] for name in section.schema if name != "learning_rate"}
    if rule is Adagrad and values["initial_accumulator_value"] == 0:
        raise section.error("initial_accumulator_value", "must be above 0, as this Adagrad has no epsilon")
    return kind, section.build(rule, rate, **values, **conventions)


def _average(blocks: list[Section], request: Request) -> dict[str, Any]:
    decays = [block["moving_average_decay"] if block["use_moving_average"] else None for block in blocks]
    for block, decay in zip(blocks, decays):
        if decay != decays[0] and "ema_decay" not in request.options:
            raise block.place.error(
                f"{block.path} has another moving average than the first block, but unifiedopt keeps one for all "
                "weights; pass ema_decay= with the decay for all, or ema_decay=None for no average"
            )
    return {} if decays[0] is None else {"ema_decay": as_stored(decays[0]), "ema_covers": "updated"}


def _frozen(train: Section, blocks: int, request: Request) -> list[Group]:
    patterns = tensorflow_patterns(train["freeze_gradient"])
    if patterns and blocks > 1 and "frozen" not in request.options:
        train.warn("freeze_gradient", "has no effect in EasyRec with several blocks; pass frozen= to freeze")
        return []
    return request.frozen_groups(patterns)


def _groups(pipeline: Node, blocks: list[Section], optimizers: tuple[Optimizer, ...], request: Request) -> list[Group]:
    """The first block is the optimizer itself, so that `learning_rate_at` gives its rate."""
    multiplier = blocks[0]["embedding_learning_rate_multiplier"]
    for block in blocks[1:]:
        if "embedding_learning_rate_multiplier" in block:
            block.warn("embedding_learning_rate_multiplier", "has no effect: EasyRec reads the first block's")
    is_wide = _has_wide_block(pipeline, blocks, request)
    splits_embeddings = len(blocks) == (3 if is_wide else 2)
    embeddings = _supplied("embeddings", request) if splits_embeddings or multiplier is not None else None
    parts = [_supplied("wide", request) or WIDE] if is_wide else []
    parts += [embeddings or EMBEDDINGS] if splits_embeddings else []
    multiplied = embeddings or MULTIPLIED
    # A group's gradient_scale replaces the optimizer's, so it has to include the caller's.
    scale = NON_NEGATIVE("gradient_scale", request.options.get("gradient_scale", 1.0))
    groups = []
    for index, part in enumerate([*parts, EVERY_NAME]):
        own = optimizers[index] if index else None
        if multiplier is not None:
            both = multiplied if part in (multiplied, EVERY_NAME) else f"^(?=.*(?:{part}))(?=.*(?:{multiplied}))"
            groups.append(Group(both, own, gradient_scale=multiplier * scale))
        if parts and (multiplier is None or part != multiplied):
            groups.append(Group(part, own))
    return groups


def _has_wide_block(pipeline: Node, blocks: list[Section], request: Request) -> bool:
    model = message(pipeline, "model_config")
    named = model and (model.find("model_class") or model.find("modelClass"))
    is_wide = "wide" in request.options or (named.value == "WideAndDeep" if named else len(blocks) > 2)
    if len(blocks) > (3 if is_wide else 2):
        raise blocks[-1].place.error(
            f"EasyRec takes at most 2 optimizer_config blocks, or 3 for WideAndDeep, got {len(blocks)}"
        )
    return is_wide and len(blocks) > 1


def _supplied(name: str, request: Request) -> str | None:
    """The caller's patterns as one regular expression."""
    patterns = check_patterns(name, request.options.pop(name, None))
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidTypeError(f"{name} takes regular expressions, got a predicate")
    return "|".join(map(str, patterns)) or None
