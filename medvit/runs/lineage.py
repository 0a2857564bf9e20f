"""Where a run's starting weights came from, and what they had been trained on."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from medvit.io.documents import read_json, read_yaml
from medvit.io.paths import exists
from medvit.runs.folder import RunFolder

Ancestor = dict[str, Any]


def parent_of(pretrained: object) -> RunFolder | None:
    """The run or export that `pretrained` names, by its folder or by its weights. An ensemble is no parent."""
    if not isinstance(pretrained, str | Path) or not exists(path := Path(pretrained).expanduser().absolute()):
        return None
    folder = RunFolder(path.parents[1] if path.parts[-2:] == ("models", "model.pt") else path)
    files = folder.weights, folder.configs / "plan.json", folder.configs / "inference.yaml"
    return folder if all(map(exists, files)) and "member_def" not in read_yaml(files[-1]) else None


def ancestors_from(pretrained: str | None, children: Collection[Path] = ()) -> list[Ancestor]:
    """The parent first. `training_images` is None where nothing tells what the weights have seen."""
    if pretrained is None:
        return []
    parent = parent_of(pretrained)
    record: Ancestor = {"source": pretrained, "training_images": None}
    if (file := parent.weights if parent else Path(pretrained)).is_file():
        with file.open("rb") as weights:
            record["sha256"] = hashlib.file_digest(weights, "sha256").hexdigest()
    elif not Path(pretrained).is_absolute():
        record["name"] = pretrained  # on Hugging Face
    if parent is None:
        return [record]
    plan = parent.plan
    record |= {"task": plan.task, "model": read_yaml(parent.configs / "inference.yaml")["model"]}
    if parent.finished:
        training = read_json(parent.eval / "summary.json")["training"]
        record |= {key: training[key] for key in ("model", "cases", "steps", "minutes")}
    if not parent.provenance.exists():
        return [record]
    provenance = read_json(parent.provenance)
    earlier = provenance.get("lineage")
    # An older run stored no lineage, but names what it started from.
    if earlier is None and parent.root not in children and (config := parent.configs / "train.yaml").is_file():
        earlier = ancestors_from(read_yaml(config).get("pretrained"), [*children, parent.root])
    return [record | {"training_images": provenance["training_images"]}, *(earlier or [])]


def lineage_of(run: RunFolder) -> list[Ancestor]:
    if not run.provenance.exists():
        return []
    stored, config = read_json(run.provenance).get("lineage"), run.configs / "train.yaml"
    return ancestors_from(read_yaml(config).get("pretrained")) if stored is None and config.is_file() else stored or []


def seen_by_ancestors(lineage: Sequence[Ancestor], digests: Mapping[str, str]) -> list[str]:
    """The cases, given with their images' digests, on which any ancestor was trained."""
    seen = {image for each in lineage for image in each["training_images"] or ()}
    return [name for name, image in digests.items() if image in seen]
