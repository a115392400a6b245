"""Record in a converted file what its verification has shown."""

from __future__ import annotations

from pathlib import Path

import onnx

from rebatch.files import atomic
from rebatch.results import Verification
from rebatch.signature.metadata import KEY, Signature


def record_padding(path: Path, check: Verification) -> bool:
    """Put the verified padding into the signature, and say whether that changed the file.

    The graph and the data files stay as they were verified.
    """
    if not check.passed or check.padding is None:
        return False
    proto = onnx.ModelProto.FromString(path.read_bytes())
    entry = next(entry for entry in proto.metadata_props if entry.key == KEY)
    metadata = {KEY: entry.value}
    signature = Signature.read(metadata, path)
    assert signature is not None
    if signature.padding == check.padding:
        return False
    signature.model_copy(update={"padding": check.padding}).store(metadata)
    entry.value = metadata[KEY]
    with atomic.staging(path) as staged:
        staged.write_bytes(proto.SerializeToString())
        atomic.move(staged, path)
    return True
