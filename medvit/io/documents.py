"""Reading the text, JSON and YAML files that people write, within limits."""

import copy
import functools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes

from medvit.errors import MedvitError

MAX_TEXT_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 200_000
MAX_NESTING = 64
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"values are nested more than {MAX_NESTING} deep, which is the limit"


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise MedvitError(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > max_bytes:
        raise MedvitError(f"{path} is larger than {max_bytes / 2**20:g} MiB, the limit for this kind of file.")
    # Paths and ids look like noise to the detector, so it samples next to nothing and drops no candidate for that.
    match = from_bytes(
        content, cp_isolation=ENCODINGS, steps=1, chunk_size=1, threshold=float("inf"), preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise MedvitError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return str(match)


def read_json(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
        return mapping

    text = read_text(path)
    try:
        value = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise MedvitError(f"{path}, line {error.lineno}, column {error.colno}: invalid JSON. {error.msg}.") from error
    except RecursionError:
        raise MedvitError(f"{path}: {_TOO_DEEP}.") from None
    except ValueError as error:
        raise MedvitError(f"{path}: {error}.") from error
    level = [value]
    for _ in range(MAX_NESTING):
        level = [x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise MedvitError(f"{path}: {_TOO_DEEP}.")
    return value


def read_yaml(path: Path) -> Any:
    """The one document in a YAML file; None if it is empty."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        return copy.deepcopy(_parse_yaml(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{start})" if error.context else ""
        raise MedvitError(f"{path}{line}: {error.problem}{context}.") from error
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # The last three come from bad `!!` tags.
        raise MedvitError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from error


@functools.lru_cache(maxsize=32)
def _parse_yaml(text: str) -> Any:
    """A command reads its bundle's files many times."""
    return yaml.load(text, _Loader)


class _Loader(yaml.SafeLoader):
    """Measures each node with its aliases expanded, before anything is built from it."""

    # YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90 and a folder called 2024-01-31 as a date.
    yaml_implicit_resolvers = {
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) not in ("int", "float", "timestamp", "value")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.values = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values_before = self.peek_event(), self.values

        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

        require(self.depth < MAX_NESTING, _TOO_DEEP)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            require(node in self.extents, f"the alias *{event.anchor} contains itself")
            self.values += self.extents[node][0]
        else:
            self.values += 1
            height = max((self.extents[child][1] for child in _children(node)), default=0) + 1
            self.extents[node] = (self.values - values_before, height)
        require(self.extents[node][1] <= MAX_NESTING, _TOO_DEEP)
        require(self.values <= MAX_YAML_VALUES, f"the file expands to more than {MAX_YAML_VALUES} values, the limit")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|Inf|INF|nan|NaN))$"),
    list("-+0123456789."),
)
