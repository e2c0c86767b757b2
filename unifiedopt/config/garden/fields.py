"""The fields and defaults of Model Garden's `optimizer_config`."""

from typing import Any

from unifiedopt.config.garden.typed import TYPED, AdamConfig, OptimizerConfig
from unifiedopt.config.schema import (
    FLAG,
    NUMBER,
    OPTIONAL_NUMBER,
    OPTIONAL_PATTERNS,
    REQUIRED,
    REQUIRED_NUMBER,
    REQUIRED_WHOLE,
    TEXT,
    WHOLE,
    Field,
    schema,
)

_STEPS = {
    "boundaries": Field(WHOLE, REQUIRED, repeated=True),
    "values": Field(NUMBER, REQUIRED, repeated=True),
    "offset": 0,
}
_DECAY = {"initial_learning_rate": REQUIRED_NUMBER, "decay_steps": REQUIRED_WHOLE, "offset": 0}
_POWER = {"initial_learning_rate": REQUIRED_NUMBER, "power": -0.5}


def _named(**fields: Any) -> dict[str, Field]:
    return schema(name=Field(TEXT), **fields)


def _optimizer(**fields: Any) -> dict[str, Field]:
    return OptimizerConfig.fields() | _named(learning_rate=0.001, **fields)


def _unchecked(names: str) -> dict[str, Field]:
    """A type that upstream declares but cannot build. A file may hold its section while it chooses another type."""
    return _optimizer(**dict.fromkeys(names.split(), OPTIONAL_NUMBER))


PLACEHOLDERS = {
    "slide": _unchecked(
        "beta_1 beta_2 epsilon weight_decay_rate weight_decay_type exclude_from_weight_decay norm_type "
        "exclude_from_layer_adaptation include_in_sparse_layer_adaptation sparse_layer_learning_rate "
        "do_gradient_rescaling ratio_clip_norm"
    ),
    "adafactor": _unchecked(
        "factored multiply_by_parameter_scale beta1 decay_rate step_offset clipping_threshold "
        "min_dim_size_to_factor epsilon1 epsilon2 weight_decay include_in_weight_decay"
    ),
}
OPTIMIZERS = {config.type: config.fields() for config in TYPED} | {
    "adagrad": _optimizer(initial_accumulator_value=0.1, epsilon=1e-7),
    "lars": _optimizer(
        momentum=0.9,
        eeta=0.001,
        weight_decay_rate=0.0,
        nesterov=False,
        classic_momentum=True,
        exclude_from_weight_decay=OPTIONAL_PATTERNS,
        exclude_from_layer_adaptation=OPTIONAL_PATTERNS,
    ),
    "sgd_experimental": _optimizer(nesterov=False, momentum=0.0, jit_compile=False),
    "adam_experimental": AdamConfig.fields() | schema(jit_compile=False),
    "adamw_experimental": AdamConfig.fields()
    | schema(weight_decay=0.0, global_clipnorm=Field(NUMBER, 1.0, nullable=True), jit_compile=False),
    "adafactor_keras": _optimizer(
        beta_2_decay=-0.8, epsilon_1=1e-30, epsilon_2=1e-3, clip_threshold=1.0, relative_step=True
    ),
}
RATES = {
    "constant": _named(learning_rate=0.1),
    "stepwise": _named(**_STEPS),
    "exponential": _named(**_DECAY, decay_rate=REQUIRED_NUMBER, staircase=Field(FLAG)),
    "polynomial": _named(**_DECAY, end_learning_rate=1e-4, power=1.0, cycle=False),
    "cosine": _named(**_DECAY, alpha=0.0),
    "power": _named(**_POWER),
    "power_linear": _named(**_POWER, total_decay_steps=REQUIRED_WHOLE, linear_decay_fraction=0.1, offset=0),
    "power_with_offset": _named(**_POWER, offset=0, pre_offset_learning_rate=1e6),
    "step_cosine_with_offset": _named(**_STEPS),
}
WARMUPS = {
    "linear": _named(warmup_steps=REQUIRED_WHOLE, warmup_learning_rate=0.0),
    "polynomial": _named(warmup_steps=REQUIRED_WHOLE, power=1.0),
}
OPTIMIZATION = schema(
    optimizer=schema(type=Field(TEXT), **OPTIMIZERS, **PLACEHOLDERS),
    learning_rate=schema(type=Field(TEXT), **RATES),
    warmup=schema(type=Field(TEXT), **WARMUPS),
    ema=OptimizerConfig.fields()
    | _named(average_decay=0.99, start_step=0, dynamic_decay=True, trainable_weights_only=True),
)
EXPERIMENT = schema(
    trainer=schema(optimizer_config=OPTIMIZATION),
    task=schema(gradient_clip_norm=OPTIONAL_NUMBER, freeze_backbone=False, differential_privacy_config={}),
    runtime=schema(mixed_precision_dtype=Field(TEXT)),
)
