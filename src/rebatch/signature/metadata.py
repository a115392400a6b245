"""The signature that a converted file carries: what a caller needs to know to run it.

It is one JSON entry in the model's metadata. Verification reads `execution`, in order to run the
file as the runner will, and checks what `padding` claims.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping

from pydantic import BaseModel, NonNegativeFloat, ValidationError

import rebatch
from rebatch.errors import ModelError
from rebatch.files import marks
from rebatch.results import Conversion, Execution, Padding
from rebatch.settings import Axis

KEY = marks.CONVERTED
# The newest format, raised only for a change that an older reader must not ignore. A file gets the
# oldest format that can hold its signature: 2 if it has `initial_state`, and otherwise 1.
FORMAT = 2


class SourceFile(BaseModel):
    name: str
    sha256: str  # of the model and then its data files


class Tolerated(BaseModel):
    """The tolerance and the error budget that the user gave, and under which the file passed."""

    rtol: NonNegativeFloat | None = None
    atol: NonNegativeFloat | None = None
    max_error: NonNegativeFloat | None = None
    max_flips: NonNegativeFloat | None = None


class _Versioned(BaseModel):
    format: int = 1


class Signature(_Versioned):
    version: str = ""  # of the rebatch that wrote the file
    source: SourceFile | None = None
    inputs: dict[str, Axis]
    outputs: dict[str, Axis]
    state: dict[str, str] = {}  # each output that feeds an input at the next time step
    # The states that do not start as zeros: one row of each, as a TensorProto in base64.
    initial_state: dict[str, str] | None = None
    ragged: list[str] | None = None  # the outputs that are padded, and have their lengths added
    squeezed: dict[str, list[int]] | None = None  # as in `Conversion`
    execution: Execution | None = None  # what tuning chose
    padding: Padding | None = None  # added once verification has shown it to be exact
    tolerance: Tolerated | None = None  # added by verification, unless the defaults applied

    @classmethod
    def of(cls, conversion: Conversion, source_name: str, source_sha256: str) -> Signature:
        # A file's name need not be valid text, and JSON has to be.
        name = source_name.encode(errors="replace").decode()
        return cls(
            version=rebatch.__version__,
            source=SourceFile(name=name, sha256=source_sha256),
            inputs={name: choice.axis for name, choice in conversion.inputs.items()},
            outputs={name: choice.axis for name, choice in conversion.outputs.items()},
            state=conversion.state,
            initial_state=conversion.initial_state or None,
            squeezed=conversion.squeezed or None,
            ragged=conversion.ragged,
        )

    @classmethod
    def read(cls, metadata: Mapping[str, str], label: object) -> Signature | None:
        """None for a file that has no signature. `label` names the file in an error."""
        if KEY not in metadata:
            return None
        try:
            if _Versioned.model_validate_json(metadata[KEY]).format > FORMAT:
                raise ModelError(f"{label} was written by a newer rebatch. Upgrade to use it.")
            return cls.model_validate_json(metadata[KEY])
        except ValidationError as error:
            raise ModelError(
                f"{label} has a damaged {KEY!r} entry in its metadata. Convert the original again."
            ) from error

    def store(self, metadata: MutableMapping[str, str]) -> None:
        stored = self.model_copy(update={"format": 2 if self.initial_state else 1})
        metadata[KEY] = stored.model_dump_json(exclude_none=True)
