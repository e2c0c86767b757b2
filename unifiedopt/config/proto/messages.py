"""The optimizer messages of EasyRec and the Object Detection API, and protobuf's rules for merging them."""

from typing import Any

from unifiedopt.config.schema import (
    OPTIONAL_NUMBER,
    PATTERN,
    REQUIRED_NUMBER,
    REQUIRED_WHOLE,
    Field,
    Kind,
    Schema,
    require_known,
    require_section,
    scalar,
    schema,
    shown,
)
from unifiedopt.config.section import ReadingRecord, Section, refuse_typos
from unifiedopt.config.syntax.document import Entries, Node, section_node


def _one_of(**messages: Schema) -> dict[str, Field]:
    return {name: Field(message, alternative=True) for name, message in messages.items()}


_PATTERNS = Field(PATTERN, [], repeated=True)

_DETECTION_RATE = _one_of(
    constant_learning_rate=schema(learning_rate=0.002),
    exponential_decay_learning_rate=schema(
        initial_learning_rate=0.002,
        decay_steps=4_000_000,
        decay_factor=0.95,
        staircase=True,
        burnin_learning_rate=0.0,
        burnin_steps=0,
        min_learning_rate=0.0,
    ),
    manual_step_learning_rate=schema(
        initial_learning_rate=0.002,
        schedule=Field(schema(step=0, learning_rate=0.002), repeated=True),
        warmup=False,
    ),
    cosine_decay_learning_rate=schema(
        learning_rate_base=0.002,
        total_steps=4_000_000,
        warmup_learning_rate=0.0002,
        warmup_steps=10_000,
        hold_base_rate_steps=0,
    ),
)
_EASYREC_RATE = _DETECTION_RATE | _one_of(
    poly_decay_learning_rate=schema(
        learning_rate_base=REQUIRED_NUMBER, total_steps=REQUIRED_WHOLE, power=REQUIRED_NUMBER, end_learning_rate=0.0
    ),
    transformer_learning_rate=schema(
        learning_rate_base=REQUIRED_NUMBER,
        hidden_size=REQUIRED_WHOLE,
        warmup_steps=REQUIRED_WHOLE,
        step_scaling_rate=1.0,
    ),
)


def _optimizers(rate: Schema, **messages: dict[str, Any]) -> dict[str, Field]:
    return _one_of(**{name: schema(learning_rate=rate, **fields) for name, fields in messages.items()})


_MOMENTUM = {"momentum_optimizer_value": 0.9}
_RMSPROP = _MOMENTUM | {"decay": 0.9, "epsilon": 1.0}
_BETAS = {"beta1": 0.9, "beta2": 0.999}
_DECAY = {"weight_decay": 1e-6}

DETECTION_OPTIMIZER = _optimizers(
    _DETECTION_RATE,
    rms_prop_optimizer=_RMSPROP,
    momentum_optimizer=_MOMENTUM,
    adam_optimizer={"epsilon": 1e-8},
) | schema(use_moving_average=True, moving_average_decay=0.9999)

DETECTION_TRAINING = schema(
    optimizer=DETECTION_OPTIMIZER,
    gradient_clipping_by_norm=0.0,
    freeze_variables=_PATTERNS,
    update_trainable_variables=_PATTERNS,
    bias_grad_multiplier=0.0,
)

EASYREC_OPTIMIZER = _optimizers(
    _EASYREC_RATE,
    rms_prop_optimizer=_RMSPROP,
    momentum_optimizer=_MOMENTUM,
    momentumw_optimizer=_MOMENTUM | _DECAY,
    adam_optimizer=_BETAS,
    adamw_optimizer=_BETAS | _DECAY,
    lazy_adam_optimizer=_BETAS,
    adam_async_optimizer=_BETAS,
    adam_asyncw_optimizer=_BETAS | _DECAY,
    adagrad_optimizer={"initial_accumulator_value": 0.1},
    ftrl_optimizer={
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_reg": 0.0,
        "l2_reg": 0.0,
        "l2_shrinkage_reg": 0.0,
    },
) | schema(use_moving_average=False, moving_average_decay=0.9999, embedding_learning_rate_multiplier=OPTIONAL_NUMBER)

EASYREC_TRAINING = schema(
    optimizer_config=Field(EASYREC_OPTIMIZER, repeated=True),
    gradient_clipping_by_norm=0.0,
    freeze_gradient=_PATTERNS,
)


def json_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def message(node: Node, *path: str) -> Node | None:
    """The message at `path`, every occurrence of it run together, as merging does."""
    if not path:
        return node
    parts = [part for name, part in node.pairs if name in (path[0], json_name(path[0]))]
    parts = [item for part in parts if part.value is not None for item in _items(part)]
    for part in parts:
        require_section(path[0], part)
    return message(_run_together(parts), *path[1:]) if parts else None


def training_section(node: Node, fields: Schema, record: ReadingRecord) -> Section:
    """A train_config. Its unknown fields are skipped; those of the optimizer inside it are errors."""
    refuse_typos(node, {**fields, **{json_name(name): spec for name, spec in fields.items()}})
    return Section(_merged(node, fields, record, skip_unknown=True), fields, "", record)


def chosen(section: Section, what: str) -> tuple[str, Section]:
    """The name and the contents of the alternative that `section` holds."""
    names = [name for name, spec in section.schema.items() if spec.alternative]
    for name in names:
        if name in section:
            return name, section.section(name)
    raise section.place.error(f"{section.path} needs {what}: one of {', '.join(names)}")


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) else [node]


def _run_together(parts: list[Node]) -> Node:
    return Node(Entries(tuple(pair for part in parts for pair in part.pairs)), parts[0].place)


def _merged(node: Node, fields: Schema, record: ReadingRecord, skip_unknown: bool = False) -> Node:
    """One entry a name: the last scalar wins, messages combine, and repeated fields become lists."""
    names = {json_name(name): name for name in fields}
    found: dict[str, list[Node]] = {}
    replaced = {}
    for written, child in node.pairs:
        name = names.get(written, written)
        if not skip_unknown:
            require_known("field", name, child, fields)
        if name not in fields or child.value is None:
            continue
        spec = fields[name]
        parts = _items(child) if spec.repeated else [child]
        for part in parts:
            if isinstance(spec.kind, Kind):
                scalar(name, part, spec.kind)
            else:
                require_section(name, part)
        if spec.alternative:
            for other in [other for other in found if other != name and fields[other].alternative]:
                _merged_field(found.pop(other), fields[other], record)  # still checked for typos
                replaced[other] = f"{child.place}: {shown(name)} replaces the earlier {other!r}"
        found.setdefault(name, []).extend(parts)
    record.warnings.extend(replaced.values())
    merged = {name: _merged_field(parts, fields[name], record) for name, parts in found.items() if parts}
    return section_node(merged, node.place)


def _merged_field(parts: list[Node], spec: Field, record: ReadingRecord) -> Node:
    if isinstance(spec.kind, Kind):
        return Node(parts, parts[0].place) if spec.repeated else parts[-1]
    if spec.repeated:
        return Node([_merged(part, spec.kind, record) for part in parts], parts[0].place)
    return _merged(_run_together(parts), spec.kind, record)
