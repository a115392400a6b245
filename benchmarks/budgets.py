"""Speed against the error budget: python -m benchmarks.budgets [MODEL...]

A MODEL is an ONNX file, or `model_encoder` or `model_decoder` of the demo. Each gets one row of a
Markdown table. Speeds are against the plain conversion on the same provider, and the figure in
brackets is the error of 99 % of fresh rows, or the fraction of flips.
"""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxruntime.quantization import quantize_dynamic

import rebatch
from benchmarks import eager
from rebatch import demo, host
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.timing import best_times
from rebatch.benchmark.workload import Workload
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.checks.budget import meter_for

BUDGETS = (0.001, 0.01, 0.05, 0.15)
DEMO = ("model_encoder", "model_decoder")
_ROUNDS, _SECONDS = 3, 0.15


class _Comparison:
    """One model's files, and the rows that they are timed and measured on."""

    def __init__(self, model: str, folder: Path, options: argparse.Namespace) -> None:
        self._for_torch = source = Path(model)
        if model in DEMO:
            source = demo.write(model, folder / "demo.onnx")
            self._for_torch = demo.write(model, folder / "native.onnx", dynamic=True)
        self._source, self._folder, self._options = source, folder, options
        self._settings = VerifySettings(threads=options.threads, providers=options.provider)
        self.files = {"plain": folder / "plain.onnx"}
        rebatch.convert(source, self.files["plain"], verify=False)
        self._workload = Workload.of(ModelPair.open(source, self.files["plain"], self._settings))
        self._meter = meter_for(self._workload.pair, "verdict", folder)
        self._exact: set[Path] = set()

    def add_quantize_dynamic(self) -> None:
        """Its kernels are the CPU's, so it is left out on other providers."""
        if "cpu" in self._settings.alternatives:
            self.files["quantize_dynamic"] = path = self._folder / "quantized.onnx"
            quantize_dynamic(self.files["plain"], path, per_channel=True)

    def add_tuned(self) -> None:
        """Tune from the largest budget down. A file that also fits the next one is kept."""
        options, used = self._options, float("inf")
        for budget in sorted(options.budgets, reverse=True):
            if used > budget / 1.25:  # tuning leaves some room as well
                path = self._folder / f"{budget}.onnx"
                tuned = rebatch.tune(
                    self._source,
                    path,
                    batch=options.batch,
                    threads=options.threads,
                    providers=options.provider,
                    max_error=budget,
                    max_flips=budget,
                )
                check = tuned.verification.budget
                assert check is not None
                used = 0 if check.exact else max(check.error or 0, check.flips or 0)
                if check.exact:
                    self._exact.add(path)
                if options.verbose:
                    print(f"  {budget}: {tuned.tuning.kept}, {tuned.tuning.seconds:.0f} s")
            self.files[str(budget)] = path

    def cells(self) -> dict[str, str]:
        seconds = self._time()
        plain = seconds[self.files["plain"]]
        texts = {path: f"{plain / seconds[path]:.2f}x" for path in seconds}
        for path in set(self.files.values()) - {self.files["plain"]}:
            texts[path] += f" ({self._loss(path)})"
        cells = {name: texts[path] for name, path in self.files.items()}
        cells["plain"] = f"{self._options.batch / plain:,.0f}"
        return cells | ({"eager torch": texts[self._for_torch]} if self._for_torch in texts else {})

    def _loss(self, path: Path) -> str:
        if path in self._exact:
            return "float32"
        measured = self._meter.measure_file(path)
        return f"{measured.flips if self._meter.discrete else measured.error:#.2g}"

    def _time(self) -> dict[Path, float]:
        """The shortest call of each file in the runner, and of the network in torch.

        They take turns, and only one is loaded at a time, as idle threads spin.
        """
        best: dict[Path, float] = {}
        for path in [*dict.fromkeys(self.files.values()), self._for_torch] * _ROUNDS:
            with self._call(path) as call:
                if call is not None:
                    seconds = best_times({path: call}, 3, _SECONDS)[path]
                    best[path] = min(seconds, best.get(path, seconds))
        return best

    @contextlib.contextmanager
    def _call(self, path: Path) -> Iterator[Callable[[], object] | None]:
        batch, settings = self._options.batch, self._settings
        feed, axes = self._workload.feed(batch), self._workload.pair.axes
        if path == self._for_torch:
            expected = self._meter.session(self.files["plain"]).run(feed)
            yield eager.call(path, feed, expected, settings.granted_threads, settings.provider.gpu)
        else:
            yield Stepper(path, settings, axes, alone=True).step(feed, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=DEMO, metavar="MODEL")
    parser.add_argument("--provider", default="cpu", help="such as cuda, or cpu,openvino")
    parser.add_argument("--budgets", type=float, nargs="+", default=BUDGETS)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--threads", type=int, default=host.usable_threads(2))
    parser.add_argument("--verbose", action="store_true", help="name the variants that are kept")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantiser's advice would land in the table
    columns = ["plain", *map(str, options.budgets), "quantize_dynamic", "eager torch"]
    print(f"{host.cpu_model()}, {options.provider}, {options.threads} threads\n")
    print("| model | plain, rows/s |", " | ".join(columns[1:]), "|")
    print("| --- " * (1 + len(columns)) + "|")
    for model in options.models:
        with tempfile.TemporaryDirectory(prefix="rebatch-benchmark-") as folder:
            comparison = _Comparison(model, Path(folder), options)
            comparison.add_quantize_dynamic()
            comparison.add_tuned()
            cells = comparison.cells()
        row = [Path(model).stem, *(cells.get(column, "not run") for column in columns)]
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
