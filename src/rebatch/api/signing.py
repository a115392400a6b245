"""Record in a converted file what its verification has shown."""

from __future__ import annotations

from pathlib import Path

import onnx

from rebatch.files import atomic
from rebatch.results import BudgetCheck, Verification
from rebatch.signature.metadata import KEY, Signature, Tolerated


def record_verified(path: Path, check: Verification) -> bool:
    """Put the verified padding and tolerance into the signature, and say whether that changed it.

    The graph and the data files stay as they were verified.
    """
    if not check.passed:
        return False
    budget = check.budget or BudgetCheck()
    given = Tolerated(
        rtol=check.rtol, atol=check.atol, max_error=budget.max_error, max_flips=budget.max_flips
    )
    shown = {"padding": check.padding, "tolerance": None if given == Tolerated() else given}
    if not (shown := {key: value for key, value in shown.items() if value is not None}):
        return False
    proto = onnx.ModelProto.FromString(path.read_bytes())
    entry = next(entry for entry in proto.metadata_props if entry.key == KEY)
    metadata = {KEY: entry.value}
    signature = Signature.read(metadata, path)
    assert signature is not None
    if (signed := signature.model_copy(update=shown)) == signature:
        return False
    signed.store(metadata)
    entry.value = metadata[KEY]
    with atomic.staging(path) as staged:
        staged.write_bytes(proto.SerializeToString())
        atomic.move(staged, path)
    return True
