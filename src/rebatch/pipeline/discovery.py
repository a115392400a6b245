"""Find the models that the config's `checkpoints` name."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from rebatch.api.sources import HUB_SCHEME, HubFile, list_on_hub
from rebatch.errors import ModelError, SurroundingsError, UsageError, escaped, quoted, require_utf8
from rebatch.files import layout, listing
from rebatch.files.stamps import short_hash
from rebatch.pipeline.config import DEMO, Chain, Config, Entry, absolute, is_pattern
from rebatch.report import REPORT_FILES
from rebatch.settings import Factory

Kind = Literal["file", "demo", "hub", "pytorch", "chain", "missing"]
DEMO_BYTES = {"model_encoder": 50 << 20, "model_decoder": 150 << 20}


@dataclass(frozen=True)
class FoundModel:
    """A model that planning has found, or the `problem` that kept it from finding one."""

    checkpoint: str
    name: str
    kind: Kind
    location: str
    size: int = 0
    problem: str | None = None
    factory: Factory | None = None
    hub_file: HubFile | None = None
    members: dict[str, FoundModel] = field(default_factory=dict)  # of a chain, by their names in it
    wire: dict[str, str] = field(default_factory=dict)

    @property
    def parts(self) -> list[FoundModel]:
        """The models of a chain, or else this model alone."""
        return list(self.members.values()) or [self]

    @property
    def files(self) -> list[Path]:
        """The files on this machine that the model comes from, as far as planning can tell."""
        if self.members:
            return [path for member in self.members.values() for path in member.files]
        if self.factory is not None:
            return [path for path in (self.factory.file, self.factory.weights) if path]
        return [Path(self.location)] if self.kind in ("file", "pytorch") else []


def discover(
    config: Config, is_published: Callable[[Path], bool]
) -> tuple[dict[str, list[FoundModel]], list[str]]:
    """The models of each entry in natural order, and a warning for each model that was left out
    without a record of what it is."""
    left_out: dict[str, str] = {}
    entries = config.checkpoints
    named = entries.items() if isinstance(entries, dict) else [(None, entry) for entry in entries]
    models: dict[tuple[str, str], FoundModel] = {}
    by_entry: dict[str, list[FoundModel]] = {}
    for name, entry in named:
        if name is not None and (re.search(r"[/\\\0]|^\.", name) or name in REPORT_FILES):
            raise UsageError(
                f"checkpoints: {name!r} cannot name a folder of results. Use a plain name."
            )
        listed = sorted(_expand(entry, name), key=_place)
        doubtful = listing.doubtful(one.location for one in listed if one.kind in ("file", "hub"))
        for found in listed:
            if found.location != entry and is_published(Path(found.location)):
                continue
            if found.location in doubtful:
                left_out[found.location] = f"checkpoints: {doubtful[found.location]}"
                continue
            other = models.setdefault((found.checkpoint, found.name), found)
            if (other.location, other.wire) != (found.location, found.wire):
                raise UsageError(
                    f"checkpoints: {quoted([other.location, found.location])} would both be "
                    f"published as {found.checkpoint}/{layout.batched_name(found.name)}. "
                    "Rename one."
                )
            if other is found:
                # The files that a glob matches are each a checkpoint, but all one entry.
                is_glob = name is None and isinstance(entry, str) and is_pattern(entry)
                by_entry.setdefault(str(entry) if is_glob else found.checkpoint, []).append(found)
    if all(found.kind == "missing" for found in models.values()):
        problems = " ".join(found.problem or "" for found in models.values())
        raise UsageError(
            f"checkpoints: {problems or 'all of these models are results. Give their originals.'}"
        )
    taken = {found.location for found in models.values()}
    return by_entry, [text for place, text in left_out.items() if place not in taken]


def _place(found: FoundModel) -> listing.NaturalKey:
    return () if found.kind == "demo" else listing.natural(found.location)


def checkpoint_name(label: str, identity: str) -> str:
    """The path's hash keeps two folders called `export` apart, whatever else is listed."""
    safe = (
        re.sub(r"[\x00-\x1f/\\]|^\.", "_", label)
        .encode(errors="replace")[:120]
        .decode(errors="ignore")
    )
    return f"{safe}-{short_hash(identity)}"


def _expand(entry: Entry, name: str | None) -> Iterator[FoundModel]:
    if isinstance(entry, Chain):
        yield _from_chain(entry, name)
        return
    if isinstance(entry, Factory):
        yield _from_factory(entry, name)
        return
    if entry.startswith(HUB_SCHEME):
        yield from _from_hub(entry, name)
        return
    if stems := [stem for stem in DEMO_BYTES if entry in (DEMO, f"{DEMO}/{stem}")]:
        for stem in stems:
            yield FoundModel(
                name or "sonic_synthetic", stem, "demo", f"{DEMO}/{stem}", DEMO_BYTES[stem]
            )
        return
    path = absolute(entry)
    paths = _matches(entry) if is_pattern(entry) else [path]
    if not paths:
        yield _missing(
            path, name, f"{entry!r} matches no model and no folder with one. Check the pattern."
        )
    for match in paths:
        yield from _models_at(match, name)


def _from_chain(entry: Chain, name: str | None) -> FoundModel:
    model = entry.name or re.sub(r"[^\w-]", "_", "_".join(entry.chain))[:50]
    # Without the wires, so that a chain whose wires are corrected replaces its published file.
    checkpoint = name or checkpoint_name(model, repr(entry.chain))
    candidates = {key: list(_expand(member, checkpoint)) for key, member in entry.chain.items()}
    members = {key: found[0] for key, found in candidates.items()}
    location = " + ".join(member.location for member in members.values())
    for key, found in candidates.items():
        problem = found[0].problem
        if len(found) > 1:
            problem = f"It stands for {quoted(one.location for one in found)}. Give one of them."
        if problem:
            problem = f"The chain's model {key!r} cannot be used. {problem}"
            return FoundModel(checkpoint, model, "missing", location, problem=problem)
    size = sum(member.size for member in members.values())
    return FoundModel(checkpoint, model, "chain", location, size, members=members, wire=entry.wire)


def _from_factory(entry: Factory, name: str | None) -> FoundModel:
    model = entry.name or entry.factory.rpartition(":")[2]
    checkpoint = name or checkpoint_name(
        model, repr((entry.factory, entry.weights, entry.arguments))
    )
    found = FoundModel(checkpoint, model, "pytorch", entry.factory, factory=entry)
    if absent := [path for path in found.files if not path.is_file()]:
        return replace(
            found, kind="missing", problem=f"{absent[0]} does not exist. Check the path."
        )
    return replace(found, size=sum(path.stat().st_size for path in found.files))


def _from_hub(address: str, name: str | None) -> list[FoundModel]:
    repository = re.split("[/@]", f"{address}/")[3]
    checkpoint = name or checkpoint_name(repository, address)
    try:
        files = list_on_hub(address)
    except (ModelError, SurroundingsError) as error:
        return [FoundModel(checkpoint, repository, "missing", address, problem=str(error))]
    return [
        FoundModel(
            checkpoint,
            Path(f.path).stem,
            "hub",
            f"{HUB_SCHEME}{f.repo}@{f.commit}/{f.path}",
            f.size,
            hub_file=f,
        )
        for f in files
    ]


def _matches(pattern: str) -> list[Path]:
    def holds_original(path: Path) -> bool:
        files = path.iterdir() if path.is_dir() and os.access(path, os.R_OK) else [path]
        return any(listing.is_model(file) and not listing.is_earlier_output(file) for file in files)

    matches = map(absolute, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    # Opening a .pt2 can run pickled code, so one is taken only if the pattern asks for it.
    programs = pattern.lower().endswith(".pt2")
    return [path for path in matches if programs or holds_original(path)]


def _models_at(path: Path, name: str | None) -> Iterator[FoundModel]:
    try:
        require_utf8(path, ModelError)
        if not path.exists():
            advice = " Write paths with `/`." if "\\" in str(path) else " Check the path."
            raise ModelError(f"{path} does not exist.{advice}")
        files = listing.models_in(path) if path.is_dir() else [path]
    except (ModelError, OSError) as error:
        yield _missing(path, name, str(error))
        return
    checkpoint = name or checkpoint_name(path.name if path.is_dir() else path.stem, str(path))
    for file in files:
        try:
            require_utf8(file, ModelError)
        except ModelError as error:
            yield _missing(file, checkpoint, str(error))
            continue
        kind: Kind = "pytorch" if file.suffix.lower() == ".pt2" else "file"
        size = file.stat().st_size if file.exists() else 0
        yield FoundModel(checkpoint, file.stem, kind, str(file), size)


def _missing(path: Path, name: str | None, problem: str) -> FoundModel:
    label = escaped(path.stem if listing.is_model(path) else path.name)
    return FoundModel(
        name or checkpoint_name(label, str(path)),
        label,
        "missing",
        escaped(path),
        problem=escaped(problem),
    )
