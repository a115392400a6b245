"""The same file on onnxruntime's CPU, as the judge of single rows of another provider's step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rebatch.errors import ModelError, RebatchError
from rebatch.files.load import outline
from rebatch.graph import queries
from rebatch.graph.dependence import dependents
from rebatch.graph.operators import is_random
from rebatch.graph.tolerances import is_finite, is_float
from rebatch.results import Precision
from rebatch.runner.agreement import Bound, nudged
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.rows import take_rows
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

# This is the name of an output that differs, True if the row agrees, or None if it shows nothing.
Finding = str | Literal[True] | None


@dataclass(frozen=True)
class Reference:
    model: BatchedModel
    session: Session
    bound: Bound
    outputs: dict[str, BatchedTensor]  # those that are compared

    @classmethod
    def open(
        cls, model: BatchedModel, settings: RuntimeSettings, precision: Precision
    ) -> Reference | None:
        """None if nothing can be compared. The files are not read after this has returned."""
        file = outline(model.path)
        drawn = dependents(
            file.graph,
            is_source=lambda node: any(
                is_random(inner) or (model.is_random and inner.op_identifier() in file.functions)
                for inner in queries.nested([node])
            ),
        )
        random = {value.name for value in drawn}
        outputs = {
            n: t for n, t in model.outputs.items() if t.dtype is not None and n not in random
        }
        if not outputs or any(tensor.dtype is None for tensor in model.inputs.values()):
            return None
        # A session of one thread starts none, so it also works in the child of a fork.
        on_cpu = settings.part(RuntimeSettings, providers=["cpu"], threads=1)
        try:
            session = Session(model.path, on_cpu, copied_data=model.data_files)
        except ModelError:  # the CPU lacks a kernel, as it does for most of bfloat16
            return None
        stated = model.signature.tolerance if model.signature else None
        return cls(model, session, Bound.of(file.graph, precision, stated), outputs)

    def judge(self, feed: Row, results: Row) -> Callable[[int], Finding]:
        """A function that compares one row of this step, given its number."""
        # Only a signature promises that a row's result does not depend on the other rows.
        alone = self.model.signature is not None

        @functools.cache
        def run(row: int | None, seed: int) -> Row:
            given = feed if row is None else row_of(feed, self.model.inputs, row)
            return self.session.call({n: nudged(a, seed) if seed else a for n, a in given.items()})

        def expected(row: int, seed: int = 0) -> Row:
            return row_of(run(row if alone else None, seed), self.outputs, 0 if alone else row)

        def finding(row: int) -> Finding:
            try:
                want, got = expected(row), row_of(results, self.outputs, row)
                for name in self.model.ragged & got.keys():  # a row that runs alone is not padded
                    got[name] = got[name][tuple(map(slice, want[name].shape))]
                fault = self.bound.fault(got, want, functools.partial(expected, row))
            except RebatchError:  # the CPU refuses this row
                return None
            if fault is None:
                return True if any(map(_has_finite_value, want.values())) else None
            # Runtimes differ in what they make of NaN and infinity.
            given = row_of(feed, self.model.inputs, row)
            return fault if all(map(is_finite, given.values())) else None

        return finding


def row_of(batch: Row, declared: Mapping[str, BatchedTensor], row: int) -> Row:
    """The `declared` tensors of a batch, as a batch of this one row."""
    return {
        name: batch[name]
        if (axis := tensor.batch_axis) is None or axis >= batch[name].ndim
        else take_rows(batch[name], axis, slice(row, row + 1))
        for name, tensor in declared.items()
    }


def _has_finite_value(array: Array) -> bool:
    return bool(np.isfinite(array).any()) if is_float(array.dtype) else array.size > 0
