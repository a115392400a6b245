"""Find sizes and values on which the original runs, and draw rows of them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch import limits
from rebatch.errors import ModelError, UsageError, require_known
from rebatch.graph.cost import SLOW_SECONDS, Cost
from rebatch.graph.shapes import Shape, Size, compatible, without_names
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row, row_bytes
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.sampling import asking, recorded, sizes
from rebatch.sampling.analysis import Analysis
from rebatch.sampling.conflicts import inputs_of
from rebatch.sampling.draw import SCALES, STYLES, Input, Style, draw
from rebatch.sampling.hints import find_hints
from rebatch.sampling.scenario import Scenario, telling_values
from rebatch.sampling.search import SizeSearch
from rebatch.settings import Axis, InputSpec, ModelSettings
from rebatch.signature.axes import row_shape
from rebatch.signature.interface import Interface

_SCORING_ROWS = 8  # half as many if they are slow
_GOOD_SCORE = 0.7
_MAX_SHAPES = 12
_MAX_MAIN_GROUPS = 4  # of recorded shapes, tried in turn until the original accepts one
# A shared input with fewer elements is treated as a switch, and takes several values. A larger one
# is treated as a weight, and is drawn once.
_MIN_WEIGHT_SIZE = 64


class Sampler:
    """Draws rows that the original accepts, from its graph, the settings or recorded rows."""

    def __init__(
        self,
        model: ir.Model,
        interface: Interface,
        axes: Mapping[str, Axis],
        settings: ModelSettings,
        seed: int,
    ) -> None:
        """`model` must have been prepared. The sampler writes inferred shapes into it."""
        self._model, self._interface, self._axes = model, interface, axes
        self.rng = np.random.default_rng(seed)
        self._row_shapes = {
            name: row_shape(spec.shape, axes[name]) for name, spec in interface.inputs.items()
        }
        self._specs = {} if isinstance(settings.inputs, Path) else settings.inputs
        require_known(self._specs, interface.inputs, "inputs", "inputs")
        self._groups: list[recorded.Alike] = []
        if isinstance(settings.inputs, Path):
            self._groups = recorded.read_rows(settings.inputs, interface, self._row_shapes, axes)
        self._by_shapes = {tuple(group.shapes.values()): group for group in self._groups}
        self._use_group(self._groups[0] if self._groups else None)
        self._analysis = Analysis(model)
        self._first_error = self._last_error = ""

    @property
    def recorded_rows(self) -> int:
        return sum(len(group.numbers) for group in self._groups)

    def recorded_in(self, scenario: Scenario) -> int:
        """The number of recorded rows that have the scenario's shapes."""
        return len(self._group_of(scenario).numbers) if self._groups else 0

    def describe_rejected(self, original: Session, main: Scenario, accepted: Row) -> str:
        """Say which recorded rows the original fails on. It runs `accepted`, a row of `main`."""

        def others(group: recorded.Alike) -> Row:
            if group is self._group_of(main):
                return accepted
            return self.draw(self._for_group(main, group), 1, mixed_scales=False)[0]

        return recorded.describe_rejected(self._groups, original, others)

    def scenarios(self, original: Session, varied: bool = True) -> list[Scenario]:
        """Find scenarios in which the original runs, starting with the best (the *main* one).

        With `varied`, these include other shared values, a second set of sizes, and every shape
        that was recorded.
        """
        for group in self._groups[:_MAX_MAIN_GROUPS] if len(self._groups) > 1 else ():
            self._use_group(group)
            with contextlib.suppress(ModelError):
                found = self._scenarios(original, varied)
                break
        else:
            found = self._scenarios(original, varied)
        if varied:
            branches = {scenario.outcomes: scenario for scenario in reversed(found)}
            resized = [
                self._for_group(scenario, group)
                for scenario in branches.values()
                for group in self._groups
                if group is not self._group_of(scenario)
            ]
            found += [scenario for scenario in resized if self._runs(original, scenario)]
        return found

    def _scenarios(self, original: Session, varied: bool) -> list[Scenario]:
        found: list[Scenario] = []
        for accepted_shapes, scored in enumerate(self._best_for_each_size(original), 1):
            runnable = [scenario for scenario in scored if scenario.score]
            # Keep trying sizes until every branch has run, because a branch may need sizes of its
            # own. For instance, each sample rate of an audio model has its own window length.
            covered = {scenario.outcomes for scenario in found}
            new = [scenario for scenario in runnable if scenario.outcomes not in covered]
            found += new or (runnable[:1] if accepted_shapes <= 2 else [])
            covered |= {scenario.outcomes for scenario in new}
            is_complete = all(scenario.outcomes in covered for scenario in scored)
            if not varied or accepted_shapes >= (2 if is_complete else _MAX_SHAPES):
                break
        if not found:
            raise self._no_valid_row(original)
        self.annotate(found[0].shapes)
        return found if varied else found[:1]

    def _best_for_each_size(self, original: Session) -> Iterator[list[Scenario]]:
        """Yield the sizes at which rows run well, from the first at which they also show much.

        Without such a size, yield those that run well, or else the one that comes closest.
        """
        search = SizeSearch(self._analysis, self._declared)
        dull: list[list[Scenario]] = []
        closest: list[list[Scenario]] = []
        has_shown = False
        for shapes in search:
            for scored in self._for_each_style(original, shapes):
                best = scored[0]
                seconds = _scoring_rows(best.cost) * len(scored) * best.cost.seconds
                search.ran(shapes, seconds, best.score >= _GOOD_SCORE)
                if best.score >= _GOOD_SCORE:
                    has_shown |= best.varies and not any(x.hint.lacks_frames for x in best.inputs)
                    if has_shown:
                        yield scored
                    else:
                        dull.append(scored)
                    break
                if best.score > (closest[0][0].score if closest else 0):
                    closest = [scored]
        if not has_shown:
            yield from dull or closest

    def draw(self, scenario: Scenario, count: int, mixed_scales: bool = True) -> list[Row]:
        """Draw rows without running the original, which may therefore reject some of them."""
        scales = np.resize(SCALES if mixed_scales else scenario.scale, count)
        group = self._group_of(scenario) if self._groups else None
        order = np.resize(self.rng.permutation(len(group.numbers)), count) if group else 0
        columns = {}
        for x in scenario.inputs:
            if group and x.name in group.arrays:
                kept = group.arrays[x.name]
                columns[x.name] = kept[order % len(kept)]
            elif x.name not in scenario.shared:
                columns[x.name] = draw(x, scales, scenario.style, self.rng)
        return [
            {name: array[k, ...] for name, array in columns.items()} | scenario.shared
            for k in range(count)
        ]

    def valid_rows(
        self, original: Session, scenario: Scenario, count: int, mixed_scales: bool = True
    ) -> list[tuple[Row, Row]]:
        """Draw up to `count` rows that the original accepts, each with its result."""
        samples: list[tuple[Row, Row]] = []
        for _ in range(4):
            rows = self.draw(scenario, count - len(samples), mixed_scales)
            samples += self._accepted(original, rows)
            if len(samples) == count or self._recorded:
                break
        if not samples:
            raise self._no_valid_row(original)
        return samples

    def stand_ins(self, original: Session, scenario: Scenario, count: int) -> list[tuple[Row, Row]]:
        """Up to `count` recorded rows of other shapes, fitted to this one, each with its result.

        A recorded row may be the only one of its shape, and copies of it would hide rows that mix.
        """
        if len(self._groups) < 2 or count <= 0:
            return []
        fitted = recorded.stand_ins(self._groups, self._group_of(scenario))
        rows = (
            drawn | row | scenario.shared
            for drawn, row in zip(self.draw(scenario, 4 * count), fitted, strict=False)
        )
        return list(itertools.islice(self._accepted(original, rows), count))

    def drawn_inputs(self, scenario: Scenario) -> list[Input]:
        """The inputs whose values are not recorded."""
        return [x for x in scenario.inputs if x.name not in self._recorded]

    def size_variations(self, scenario: Scenario) -> Iterator[list[sizes.Shapes]]:
        """Other shapes for the inputs, as `sizes.variations` gives them."""
        declared = dict(self._declared)
        for x in scenario.inputs:
            if x.spec.columns:  # they are counted along the last axis, so that keeps its size
                declared[x.name] = [*declared[x.name][:-1], x.shape[-1]]
        return sizes.variations(declared, scenario.shapes, self.rng)

    def resized(self, scenario: Scenario, shapes: sizes.Shapes) -> Scenario:
        """The scenario with other input shapes. The graph is read again only if it has to be."""
        has_length = any(x.hint.is_length for x in self.drawn_inputs(scenario))
        if has_length or not all(sizes.can_fit(x.shape, shapes[x.name]) for x in scenario.inputs):
            inputs = self._inputs(shapes)
        else:
            inputs = [
                replace(x, shape=shapes[x.name], hint=x.hint.resized(x.shape, shapes[x.name]))
                for x in scenario.inputs
            ]
        kept = {name: a for name, a in scenario.shared.items() if a.shape == shapes[name]}
        shared = [x for x in inputs if x.name in scenario.shared]
        (values,) = self.draw(Scenario(shared, scenario.style, kept), 1, mixed_scales=False)
        return Scenario(inputs, scenario.style, values)

    def annotate(self, shapes: sizes.Shapes) -> None:
        """Infer the shapes inside the model for these input shapes."""
        self._analysis.annotate(shapes)

    def cost(self, shapes: sizes.Shapes) -> Cost:
        """The estimated cost of a row of these shapes. This may annotate the model for them."""
        return self._analysis.costs(shapes).usual

    def most_cost(self, shapes: sizes.Shapes) -> Cost:
        """Like `cost`, but with every size that the data decide as large as it can be."""
        return self._analysis.costs(shapes).most

    def question(self, scenario: Scenario) -> str:
        """Ask the user about the input that is the likeliest reason why rows show nothing."""
        return asking.question(scenario.inputs, self._declared)

    def scenario_of(self, row: Row) -> Scenario:
        """The scenario that a given row belongs to."""
        shapes = {name: array.shape for name, array in row.items()}
        shared = {name: row[name] for name in row if self._axes[name] == "shared"}
        return Scenario(self._inputs(shapes), STYLES[0], shared, self.cost(shapes))

    def _inputs(self, shapes: sizes.Shapes) -> list[Input]:
        self.annotate(shapes)
        hints = find_hints(self._model.graph, self._model.opset_imports)
        inputs = []
        for name, spec in self._interface.inputs.items():
            dtype, given = (spec.dtype or ir.DataType.FLOAT).numpy(), self._specs.get(name)
            inputs.append(Input(name, dtype, shapes[name], hints[name], given or InputSpec()))
        return inputs

    def _use_group(self, group: recorded.Alike | None) -> None:
        """Let these recorded rows be those of the main scenario."""
        self._recorded = group.arrays if group else {}
        self._declared = {n: self._known_shape(n, shape) for n, shape in self._row_shapes.items()}
        if group and len(self._groups) > 1:
            named = self._named_sizes(group)
            for shape in self._declared.values():
                shape[:] = [named.get(size, size) for size in shape]

    def _named_sizes(self, group: recorded.Alike) -> dict[Size, int]:
        """The sizes that recorded rows give to named dimensions, which other inputs then follow."""
        return {
            name: size
            for x, shape in group.shapes.items()
            for name, size in zip(self._row_shapes[x] or (), shape, strict=False)
            if isinstance(name, str)
        }

    def _group_of(self, scenario: Scenario) -> recorded.Alike:
        shapes = {x.name: x.shape for x in scenario.inputs if x.name in self._recorded}
        if len(shapes) == len(self._recorded):
            return self._by_shapes[tuple(shapes[name] for name in self._recorded)]
        return next(group for group in self._groups if shapes.items() <= group.shapes.items())

    def _for_group(self, scenario: Scenario, group: recorded.Alike) -> Scenario:
        named = self._named_sizes(group)
        shapes = {
            x.name: tuple(named.get(name, size) for name, size in zip(names, x.shape, strict=True))
            for x in scenario.inputs
            for names in [self._row_shapes[x.name] or x.shape]
        }
        resized = self.resized(scenario, shapes | group.shapes)
        # Hundreds of shapes may be recorded, so the graph is not analysed for each.
        growth = max(resized.row_bytes / max(scenario.row_bytes, 1), 1)
        seconds, peak_bytes, row_bytes = (part * growth for part in scenario.cost)
        cost = Cost(seconds, int(peak_bytes), int(row_bytes))
        return replace(scenario, inputs=resized.inputs, shared=resized.shared, cost=cost)

    def _runs(self, original: Session, scenario: Scenario) -> bool:
        rows = self.draw(scenario, self.recorded_in(scenario))
        return any(self._accepted(original, rows))

    def _known_shape(self, name: str, declared: Shape | None) -> Shape:
        if name in self._recorded:
            return list(self._recorded[name].shape[1:])
        given = self._specs.get(name, InputSpec()).shape
        if given is None:
            if declared is None:
                raise ModelError(
                    f"The input {name!r} has no declared shape. Give a row's shape in the config, "
                    f"as `inputs: {{{name}: {{shape: [1, 8]}}}}`."
                )
            return list(declared)
        if declared is not None and not compatible(tuple(given), without_names(declared)):
            raise UsageError(f"inputs.{name}.shape is {given}, but a row has the shape {declared}.")
        return list(given)

    def _for_each_style(self, original: Session, shapes: sizes.Shapes) -> Iterator[list[Scenario]]:
        """Yield the scored scenarios of each style of drawing, the best first."""
        elements = sum(math.prod(shape) for shape in shapes.values())
        if elements * 8 * _SCORING_ROWS > limits.MAX_INPUT_BYTES:
            if all(isinstance(size, int) for shape in self._declared.values() for size in shape):
                raise UsageError(
                    f"One row has {elements:,} input values, so a few rows exceed the limit of "
                    f"{limits.MAX_INPUT_BYTES:,} bytes of generated input. Verify a smaller export."
                )
            return
        inputs = self._inputs(shapes)
        if scaling := [x for x in inputs if x.hint.is_scale]:
            rows = self.draw(Scenario(inputs, STYLES[0]), _SCORING_ROWS)
            largest = {x.name: np.max([row[x.name] for row in rows], 0) for x in scaling}
            self._analysis.assume_scales({name: np.asarray(a) for name, a in largest.items()})
        for style in STYLES:
            scored = [self._scored(original, s) for s in self._with_shared_values(inputs, style)]
            yield sorted(scored, key=lambda scenario: (-scenario.score, not scenario.varies))
            if not any(scenario.score for scenario in scored) and self._analysis.conflict(shapes):
                return  # other values cannot mend that

    def _with_shared_values(self, inputs: list[Input], style: Style) -> list[Scenario]:
        """Scenarios that differ in the values of the shared inputs."""
        shared = [x for x in inputs if self._axes[x.name] == "shared"]
        switches = [x for x in shared if math.prod(x.shape) < _MIN_WEIGHT_SIZE]
        weights = [x for x in shared if math.prod(x.shape) >= _MIN_WEIGHT_SIZE]
        (fixed,) = self.draw(Scenario(weights, style), 1, mixed_scales=False)
        drawn = self.draw(Scenario(switches, style), 96, mixed_scales=False)
        return [Scenario(inputs, style, fixed | row) for row in telling_values(switches, drawn)]

    def _scored(self, original: Session, scenario: Scenario) -> Scenario:
        """Run a few rows, and fill in the scenario's score, its cost and what its outputs show."""
        cost = self.cost(scenario.shapes)
        count, score, digests = _scoring_rows(cost), 0.0, set()
        for _, result in self._accepted(original, self.draw(scenario, count)):
            score += _row_score(result)
            digests.add(tuple(map(_digest, result.values())))
            scenario.output_bytes = row_bytes(result)
        scenario.score, scenario.varies = score / count, len(digests) > 1
        seen = scenario.row_bytes + scenario.output_bytes  # the data may decide an output's size
        scenario.cost = Cost(cost.seconds, max(cost.peak_bytes, seen), max(cost.row_bytes, seen))
        return scenario

    def _accepted(self, original: Session, rows: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
        """The rows that the original accepts, each with its result."""
        for row in rows:
            try:
                yield row, original.run(row)
            except RunError as error:
                self._last_error = str(error)
                self._first_error = self._first_error or self._last_error

    def _no_valid_row(self, original: Session) -> ModelError:
        if self._recorded:
            advice = (
                "It rejects every recorded row that was tried. Check that the recording belongs to "
                "this model"
            )
        else:
            shapes = next(sizes.candidates(self._declared))
            inputs, conflict = self._inputs(shapes), self._analysis.conflict(shapes)
            suspects = asking.behind_error(self._model.graph, self._first_error)
            suspects = inputs_of(conflict.node) if conflict else suspects
            advice = asking.question(inputs, self._declared, suspects, conflict is not None)
        return ModelError(
            f"No valid row was found for {original.label}, so nothing was verified. {advice}. "
            f"The last attempt failed with: {self._last_error}"
        )


def _row_score(result: Row) -> float:
    """From 1 for a result that is finite, to almost 0 for one with much NaN or infinity."""
    floats = [a.astype(float) for a in result.values() if a.size and is_float(a.dtype)]
    return 0.01 + 0.99 * min((np.isfinite(a).mean() for a in floats), default=1) ** 8


def _scoring_rows(cost: Cost) -> int:
    return _SCORING_ROWS // 2 if cost.seconds > SLOW_SECONDS else _SCORING_ROWS


def _digest(array: Array) -> int:
    return hash(tuple(array.flat) if array.dtype == object else array.tobytes())
