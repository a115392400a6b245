"""Decide whether a command may write over an existing file.

A shell turns `rebatch convert models/*.onnx` into a source and a destination when the folder holds
two models, so a destination that exists may well be somebody's only copy of another model.
"""

from __future__ import annotations

import contextlib
import filecmp
from pathlib import Path

import onnx_ir as ir

from rebatch.errors import MismatchError, ModelError, UsageError
from rebatch.files import layout, save
from rebatch.files.load import ModelFile, load
from rebatch.graph import queries
from rebatch.settings import VerifySettings
from rebatch.signature.axes import BATCH
from rebatch.signature.interface import Interface, check_interfaces
from rebatch.signature.metadata import Signature
from rebatch.verification import verifier


def check_replaceable(source: Path, destination: Path, settings: VerifySettings) -> None:
    """Refuse a destination that exists, unless it is empty or an earlier output of `source`."""
    if not destination.is_file() or not destination.stat().st_size:
        return
    if destination.name in layout.output_names(source):
        return
    original = load(source)
    save.check_destination(destination, original.files)
    with contextlib.suppress(ModelError):  # what cannot be read or run is not recognised
        if _is_output_of(original, load(destination), settings):
            return
    raise UsageError(
        f"{destination} exists, and is not an earlier output of {source}, so it was left alone. "
        "The second path is the destination: to process several models, give them one at a time. "
        "To replace the file, add --force."
    )


def _is_output_of(source: ModelFile, earlier: ModelFile, settings: VerifySettings) -> bool:
    ours, theirs = Interface.of(source.model), Interface.of(earlier.model)
    try:
        check_interfaces(ours, theirs)
    except MismatchError:
        return False
    signature = Signature.read(earlier.model.metadata_props, earlier.path)
    if signature is not None and signature.source is not None:
        # The name alone is enough, since a checkpoint is often retrained in place.
        if signature.source.name == source.path.name or signature.source.sha256 == source.sha256:
            return True
    elif _names_batch(theirs) and not _names_batch(ours) and _is_engine_output(earlier.model):
        return True
    # Two policies of one robot have the same names and shapes, so only results tell them apart.
    if filecmp.cmp(source.path, earlier.path, shallow=False):
        return False
    return verifier.run_same(source.path, earlier.path, settings).passed


def _names_batch(interface: Interface) -> bool:
    return any(BATCH in (spec.shape or ()) for spec in interface.inputs.values())


def _is_engine_output(model: ir.Model) -> bool:
    """Files of release 0.1 have no signature. Unlike most exports, they name every node, and keep
    their constants as initializers."""
    return all(node.name and node.op_type != "Constant" for node in queries.nested(model.graph))
