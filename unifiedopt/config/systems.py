"""Tells from a tree's shape which system it belongs to, and hands it to that system's importer."""

import re

from unifiedopt.config import own_format
from unifiedopt.config.garden import experiment
from unifiedopt.config.garden.fields import EXPERIMENT, OPTIMIZATION, OPTIMIZERS
from unifiedopt.config.proto import detection, easyrec
from unifiedopt.config.proto.messages import message
from unifiedopt.config.reading import Reading, Request
from unifiedopt.config.schema import require_section, shown
from unifiedopt.config.syntax.document import Node, section_node
from unifiedopt.errors import InvalidValueError, nearest

LIKES = {
    "EasyRec": ("easyrec", "tf1"),
    "Object Detection API": ("object_detection", "tf1", "tf2"),
    "Model Garden": ("model_garden", "tf2"),
    "unifiedopt": (),
}
ALL_LIKES = sorted({like for likes in LIKES.values() for like in likes})
PROTO_FIELD = re.compile(r"[a-z]_?opti|moving_?av", re.IGNORECASE)  # adam_optimizer, use_moving_average
GARDEN_FIELDS = {*EXPERIMENT, *OPTIMIZATION, *OPTIMIZERS, "optimizer_config", "type"}
TOP_FIELDS = ("train_config", "trainer", "optimizer_config", "optimizer")


def read(node: Node, request: Request) -> Reading:
    require_section("a config", node)
    fields = node.fields
    if "options" in fields or ("format" in fields and fields["format"].value == own_format.FORMAT):
        _accept("unifiedopt", node, request)
        return own_format.read(node, request.record)
    training = message(node, "train_config")
    for name, system in (("optimizer_config", "EasyRec"), ("optimizer", "Object Detection API")):
        block = message(training or node, name)
        if block and (training or _is_proto_block(block)):
            return _read_proto(system, node, training or node, request)
    if training:
        raise _no_optimizer(training, "train_config")
    legacy = node.find("train", "optimizer") or node.find("model", "optimizer")
    if legacy and fields.keys().isdisjoint(TOP_FIELDS):
        raise legacy.place.error(
            "an optimizer under 'train' or 'model' is the older layout of Model Garden's legacy models, which is "
            "not read; write the optimizer and its learning_rate as a trainer.optimizer_config section"
        )
    if _is_proto_block(node) and not fields.keys() & EXPERIMENT.keys():
        return _read_bare_block(node, request)
    if not fields.keys() & GARDEN_FIELDS and request.base is None:
        raise _no_optimizer(node, "the config")
    _accept("Model Garden", node, request)
    return experiment.read(node, request)


def _is_proto_block(node: Node) -> bool:
    return any(PROTO_FIELD.search(name) for name in node.fields)


def _accept(system: str, node: Node, request: Request) -> None:
    if request.like is not None and request.like not in LIKES[system]:
        valid = " or ".join(map(repr, LIKES[system])) or "none"
        raise node.place.error(f"like={request.like!r} does not fit this {system} config, which takes {valid}")
    if request.base is not None and system != "Model Garden":
        raise node.place.error(f"base= is for Model Garden configs, and this one is for {system}")


def _read_proto(system: str, pipeline: Node, training: Node, request: Request) -> Reading:
    _accept(system, pipeline, request)
    return easyrec.read(pipeline, training, request) if system == "EasyRec" else detection.read(training, request)


def _read_bare_block(block: Node, request: Request) -> Reading:
    """The inside of an optimizer block, which EasyRec and the Object Detection API spell alike."""

    def read_as(system: str, asked: Request) -> Reading:
        name = "optimizer_config" if system == "EasyRec" else "optimizer"
        return _read_proto(system, block, section_node({name: block}, block.place), asked)

    if request.like is not None:
        return read_as("EasyRec" if request.like == "easyrec" else "Object Detection API", request)
    readings, problems = {}, {}
    for system in ("EasyRec", "Object Detection API"):
        try:
            readings[system] = read_as(system, Request(None, dict(request.options), request.base))
        except InvalidValueError as error:
            problems[system] = error
    if not readings:
        if len(set(map(str, problems.values()))) == 1:
            raise problems["EasyRec"]
        raise InvalidValueError("\n".join(f"{problem} (read as {system})" for system, problem in problems.items()))
    first, *others = (reading.optimizer.settings() | {"like": None} for reading in readings.values())
    if others and others[0] != first:
        raise block.place.error(
            "this block could be EasyRec's or the Object Detection API's, and they read it differently; "
            'name the system with like="easyrec" or like="object_detection"'
        )
    return read_as(next(iter(readings)), request)


def _no_optimizer(node: Node, what: str) -> Exception:
    for name, child in node.fields.items():
        if abs(len(name) - 12) < 8 and name not in TOP_FIELDS and (close := nearest(name, TOP_FIELDS, 0.8)):
            return child.place.error(f"{what} has no optimizer section; did you mean {close!r} for {shown(name)}?")
    return node.place.error(
        f"{what} has no optimizer section: expected train_config.optimizer_config (EasyRec), "
        "train_config.optimizer (Object Detection API), trainer.optimizer_config (Model Garden), "
        "one of those blocks alone, or the result of to_config()"
    )
