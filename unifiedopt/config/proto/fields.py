"""The fields and defaults of the optimizer messages of EasyRec and the Object Detection API."""

from typing import Any

from unifiedopt.config.schema import OPTIONAL_NUMBER, PATTERN, REQUIRED_NUMBER, REQUIRED_WHOLE, Field, Schema, schema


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
