"""Compare a backend's first steps with onnxruntime's CPU, and then get out of the way.

A file that is right on one provider can be wrong on another, and only for some inputs. So a few of
the caller's own rows are run again. Any one of them may flip by rounding, and rows that are alike
all flip together, so only distinct rows count, and they add up over steps. The *lead* is the number
of rows that differ, less the number that agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from rebatch.errors import MismatchError
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.checks import count_rows
from rebatch.runner.reference import Reference, row_of
from rebatch.runtime.arrays import Row, digest

_WRONG_LEAD = 3  # the lead at which the backend counts as wrong
_STEP_LEADS = range(-3, 8)  # a step's rows are compared while the lead among them is in this range
_STEP_ROWS = 32  # and up to this number
# It is right once this many distinct rows agree. States start alike, so that takes several steps.
_ENOUGH_ROWS, _ENOUGH_STEPS = 8, 3
_MOST_ROWS, _MOST_STEPS = 256, 1000  # the end, for a caller whose rows never decide it

Digests = tuple[bytes, ...]  # of some inputs of one row


class FirstSteps:
    """Wraps a `Backend`. When the comparison is over, `run` becomes the wrapped one's own."""

    def __init__(self, backend: Backend, reference: Reference, provider: str) -> None:
        self._backend = backend
        self.active, self.take, self.give = backend.active, backend.take, backend.give
        self.download, self.fill_rows = backend.download, backend.fill_rows
        self.order_caller, self.synchronize = backend.order_caller, backend.synchronize
        self._reference, self._provider = reference, provider
        self._replays = not backend.no_cuda_graph
        model = reference.model
        # Rows are told apart by what the caller gives, or by their states if that is all.
        self._given = [n for n in model.inputs if n not in model.state.values()] or [*model.inputs]
        self._steps = 0
        self._lead = 0  # never below 0, so that a warm-up that agrees does not outvote real rows
        self._wrong_output = ""
        self._tried: set[tuple[Digests, Digests]] = set()
        self._agreed: set[Digests] = set()
        self._spent: Row = {}  # the last inputs in which no new row was left

    @property
    def no_cuda_graph(self) -> str | None:
        return self._backend.no_cuda_graph

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the step that shows a fault on, this raises."""
        backend = self._backend
        self._require_right()
        results = backend.run(feed)
        if not backend.no_cuda_graph:
            # The states must not live in a graph's buffers, which a failing step would overwrite.
            results = {name: tensor.copy() for name, tensor in results.items()}
        self._compare(
            {name: backend.download(tensor) for name, tensor in feed.items()},
            {name: backend.download(tensor) for name, tensor in results.items()},
        )
        self._require_right()
        if self._is_over():
            self.run = backend.run  # type: ignore[method-assign]
            del self._reference, self._spent  # the CPU's session and a batch take much memory
        return results

    def _is_over(self) -> bool:
        if self._steps >= _MOST_STEPS or len(self._tried) >= _MOST_ROWS:
            return True
        return not self._lead and len(self._agreed) >= _ENOUGH_ROWS and self._steps >= _ENOUGH_STEPS

    def _compare(self, feed: Row, results: Row) -> None:
        self._steps += 1
        judge, lead = self._reference.judge(feed, results), 0
        for count, (row, given) in enumerate(self._new_rows(feed), 1):
            finding = judge(row)
            if isinstance(finding, str):
                self._wrong_output, lead = finding, lead + 1
            elif finding:
                self._agreed.add(given)
                lead -= 1
            if lead not in _STEP_LEADS or count == _STEP_ROWS:
                break
        self._lead = max(0, self._lead + lead)

    def _require_right(self) -> None:
        if self._lead < _WRONG_LEAD:
            return
        graph = (
            "Load it with cuda_graph=False. If that does not help, use" if self._replays else "Use"
        )
        raise MismatchError(
            f"{self._reference.model.path} gives other results on the provider {self._provider!r} "
            f"than on 'cpu': the output {self._wrong_output!r} differs in most of the rows that "
            f"were compared, so do not trust this runner's earlier results either. {graph} the "
            "provider 'cpu'. If the difference is acceptable, convert the original again with a "
            "larger `rtol` or `max_error`."
        )

    def _new_rows(self, feed: Row) -> Iterator[tuple[int, Digests]]:
        """Yield in random order the rows that are unlike those so far, with their digests.

        States drift even under a warm-up of zeros, so they make a row new only at the very start.
        """
        inputs, is_start = self._reference.model.inputs, self._steps <= _ENOUGH_STEPS
        if self._spent and all(np.array_equal(feed[n], a) for n, a in self._spent.items()):
            return
        _, rows = count_rows(feed, inputs)
        for row in np.random.default_rng(self._steps).permutation(rows).tolist():
            values = row_of(feed, inputs, row)
            given = tuple(digest(values[name]) for name in self._given)
            with_states = tuple(map(digest, values.values())) if is_start else ()
            if (given, with_states) not in self._tried:
                self._tried |= {(given, with_states), (given, ())}
                yield row, given
        if not is_start:
            self._spent = {name: feed[name].copy() for name in self._given}
