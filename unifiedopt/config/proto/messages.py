"""Finding and merging messages by protobuf's rules."""

from unifiedopt.config.schema import Field, Kind, Schema, require_known, require_section, scalar, shown
from unifiedopt.config.section import ReadingRecord, Section, refuse_typos
from unifiedopt.config.syntax.document import Entries, Node, section_node


def json_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def message(node: Node, name: str) -> Node | None:
    """The message of that name, every occurrence of it run together, as merging does."""
    parts = [part for written, part in node.pairs if written in (name, json_name(name))]
    parts = [item for part in parts if part.value is not None for item in _items(part)]
    for part in parts:
        require_section(name, part)
    return _run_together(parts) if parts else None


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
