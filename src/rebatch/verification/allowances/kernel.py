"""Some results for extreme rows depend on the kernel that the runtime picks, not on the graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from rebatch.graph.tolerances import is_finite
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.compare import same_shapes
from rebatch.verification.faults import Difference
from rebatch.verification.probes.undefined import UndefinedProbe
from rebatch.verification.trials import Trial


class Kernel(Allowance):
    name = "kernel"
    bound = 0.0  # such an output says nothing about the file
    wording = "were not judged where the runtime's own result depends on the kernel"

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        undefined = [self._undefined(difference.fed) for difference in differences]
        cause = "the runtime's fusions"
        doubtful = [
            d for d, known in zip(differences, undefined, strict=True) if self._differs(d, known)
        ]
        if not (provider := self.case.pair.provider).in_onnxruntime:
            # Runtimes differ on these, as on Relu(NaN). All other rows have to be right there.
            cause = f"NaN and infinity on {provider.title}"
            doubtful = [d for d in doubtful if not all(map(is_finite, (d.fed | d.want).values()))]
        agreeing = self._agreeing_unfused(doubtful)
        for difference, known in zip(differences, undefined, strict=True):
            if difference in agreeing:
                yield Excuse(dict.fromkeys(difference.got, math.inf), cause=cause)
            elif covered := known.keys() & difference.got.keys():
                yield Excuse(dict.fromkeys(covered, math.inf), cause=next(iter(known.values())))
            else:
                yield None

    def spoilers(self, trial: Trial) -> dict[int, str]:
        """An undefined value may set a size or an index."""
        found = enumerate(map(self._undefined, trial.steps[0]))
        return {k: next(iter(known.values())) for k, known in found if known}

    def _undefined(self, row: Row) -> dict[str, str]:
        case = self.case
        probe = case.opened(UndefinedProbe, lambda: UndefinedProbe(case.pair))
        return probe.outputs(row, is_lowered=not case.is_exact)

    def _differs(self, difference: Difference, undefined: dict[str, str]) -> bool:
        got = {name: array for name, array in difference.got.items() if name not in undefined}
        return not self.tolerance.worst(got, difference.want).is_within

    def _agreeing_unfused(self, differences: Sequence[Difference]) -> set[Difference]:
        """The rows on which the two graphs agree once onnxruntime fuses nothing.

        A fused kernel may overflow, or lose a NaN, where its separate operators do not.
        """
        case, agreeing = self.case, set()
        with contextlib.suppress(RunError, ShapeMismatch):
            wanted = [self._unfused(case.pair.original).run(d.fed) for d in differences]
            for d, want in zip(differences, wanted, strict=True):
                session, row = self._unfused(case.pair.batched), d.row or 0
                result = case.run_rows(session, d.batch, d.to_replay().compared(0))[row]
                got = {name: result[name] for name in d.got}
                if same_shapes(got, want) and self.tolerance.worst(got, want).is_within:
                    agreeing.add(d)
        return agreeing

    def _unfused(self, path: Path) -> Session:
        settings = self.case.pair.settings
        return self.case.opened(("unfused", path), lambda: Session(path, settings, level="none"))
