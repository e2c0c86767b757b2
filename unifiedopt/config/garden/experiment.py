"""A Model Garden experiment, or any part of it down to one optimizer, as an optimizer."""

from typing import Any

from unifiedopt.config.garden import rates
from unifiedopt.config.garden.fields import EXPERIMENT, OPTIMIZERS, PLACEHOLDERS
from unifiedopt.config.garden.optimizers import read_clipping, read_rule
from unifiedopt.config.reading import Reading, Request, planned_steps
from unifiedopt.config.schema import require_known, require_section
from unifiedopt.config.section import Section, refuse_typos
from unifiedopt.config.syntax.document import Node, nested, section_node
from unifiedopt.schedules import Schedule


def read(node: Node, request: Request) -> Reading:
    node = _as_experiment(node)
    if request.base is not None:
        node = _overlay(_as_experiment(request.base), node)
    experiment = Section(node, EXPERIMENT, "", request.record)
    trainer, task = experiment.section("trainer"), experiment.section("task")
    for part in (trainer, task):
        refuse_typos(section_node(part.fields, part.place), part.schema)
    config = trainer.section("optimizer_config")
    config.path = ""
    config.refuse_unknown_fields()
    _refuse_incomplete(config)

    kind = config.section("optimizer")["type"]
    section = config.section("optimizer").section(kind)
    rule, options = read_rule(kind, section, request.options)
    options |= read_clipping(kind, section, _earlier_clip(experiment, kind, section)) | _average(config)
    _check_task(task, request)
    if groups := request.frozen_groups():
        options["groups"] = groups
    optimizer = section.build(rule, _rate(config, section), **options)
    steps = planned_steps(node.find("trainer"), "train_steps")
    return Reading("Model Garden", [kind], optimizer, request.record, steps)


def _as_experiment(node: Node) -> Node:
    """Wraps a part of an experiment in the sections that it belongs in."""
    require_section("a Model Garden config", node)
    fields = node.fields
    if "trainer" in fields:
        return node
    beside = {name: fields.pop(name) for name in ("task", "runtime") if name in fields}
    path = [] if "optimizer_config" in fields else ["optimizer_config"]
    if path and "optimizer" not in fields and fields.keys() & {"type", *OPTIMIZERS}:
        path.append("optimizer")
    part = section_node(fields, node.place)
    for name in reversed(path):
        part = section_node({name: part}, node.place)
    return section_node(beside | {"trainer": part}, node.place)


def _overlay(base: Node, top: Node) -> Node:
    if not (base.is_section and top.is_section):
        return top
    under = base.fields
    over = {name: _overlay(under[name], node) if name in under else node for name, node in top.pairs}
    return section_node(under | over, top.place)


def _type_of(choice: Section) -> str | None:
    kind: str | None = choice["type"]
    if kind in PLACEHOLDERS and kind in choice.schema:
        raise choice.error("type", f"is {kind!r}, a placeholder that Model Garden itself cannot build")
    if kind is not None:
        valid = [name for name in choice.schema if name != "type" and name not in PLACEHOLDERS]
        require_known(choice.path_of("type"), kind, choice.fields["type"], valid)
    return kind


def _refuse_incomplete(config: Section) -> None:
    optimizer, rate, warmup = map(config.section, ("optimizer", "learning_rate", "warmup"))
    kind = _type_of(optimizer)
    has_own_rate = kind is not None and "learning_rate" in optimizer.section(kind)
    missing = [] if kind else ["optimizer.type"]
    # Settings without a `type` beside them are meant for the type that the experiment chooses.
    for choice, optional in ((rate, has_own_rate), (warmup, True)):
        if name := _type_of(choice):
            missing += choice.section(name).missing()
        elif not optional or (choice.fields and "type" not in choice.fields):
            missing.append(choice.path_of("type"))
    if missing:
        template = repr(nested(dict.fromkeys(missing, ...))).replace("Ellipsis", "...")
        raise config.place.error(
            f"optimizer_config lacks {', '.join(missing)}. Model Garden takes what a file leaves out from "
            f"the Python experiment; supply it with base={template}"
        )


def _rate(config: Section, optimizer: Section) -> Any:
    choice, warmup = config.section("learning_rate"), config.section("warmup")
    if kind := choice["type"]:
        rate = rates.read_rate(kind, choice.section(kind))
        if "learning_rate" in optimizer:
            optimizer.note("learning_rate", "gives way to the learning_rate section")
    elif not isinstance(rate := optimizer.fields["learning_rate"].value, Schedule):
        rate = optimizer["learning_rate"]
    if kind := warmup["type"]:
        rate = rates.with_warmup(kind, warmup.section(kind), rate)
    return rates.with_time_decay(optimizer, rate) if "decay" in optimizer.schema else rate


def _earlier_clip(experiment: Section, kind: str, optimizer: Section) -> float | None:
    """The tighter of the global clips that the task and AdamWeightDecay apply."""
    task = experiment.section("task")
    limits = [task["gradient_clip_norm"]] if "gradient_clip_norm" in task else []
    if kind == "adamw" and (own := optimizer["gradient_clip_norm"]) > 0:
        if experiment.section("runtime")["mixed_precision_dtype"] == "float16":
            optimizer.warn(
                "gradient_clip_norm",
                f"is skipped, as upstream skips it in float16 training; pass global_clip_norm={own} to clip",
            )
        else:
            limits.append(own)
    return min((limit for limit in limits if limit > 0), default=None)


def _average(config: Section) -> dict[str, Any]:
    if "ema" not in config:
        return {}
    ema = config.section("ema")
    for name in ("clipnorm", "clipvalue", "global_clipnorm"):
        if name in ema:
            ema.warn(name, "has no effect; set it on the optimizer")
    return {
        "ema_decay": ema["average_decay"],
        "ema_warmup": ema["dynamic_decay"],
        "ema_start_step": ema["start_step"],
        "ema_init": "zero",
        "ema_covers": "weights" if ema["trainable_weights_only"] else "model",
    }


def _check_task(task: Section, request: Request) -> None:
    """Settings of the task that change training, and that an optimizer cannot apply from the file alone."""
    if "differential_privacy_config" in task:
        raise task.error(
            "differential_privacy_config",
            "cannot be applied: unifiedopt adds no noise, so training would not be differentially private. "
            "To go on, set it to null, and clip and add noise to the gradients yourself or train without privacy",
        )
    trainable = task.fields["model"].find("backbone_trainable") if "model" in task else None  # SimCLR's spelling
    freezes = ("freeze_backbone" in task and task["freeze_backbone"]) or (trainable and trainable.value is False)
    if freezes and "frozen" not in request.options:
        raise task.error(
            "freeze_backbone" if "freeze_backbone" in task else "model",
            "freezes the backbone, but the file does not say which weights that is; name them, as in "
            'frozen=["^backbone"], or pass frozen=[] if your model freezes them itself',
        )
    losses = task.fields.get("losses")
    if losses and (decay := losses.find("l2_weight_decay")) and decay.value:
        task.note("losses.l2_weight_decay", f"({decay.value}) is a term of the loss; add it to yours")
