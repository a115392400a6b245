"""Measure the fraction of faulty files that `rebatch.verify` catches."""

import argparse
import collections
import tempfile
from pathlib import Path

import rebatch
from benchmarks.mutation import measure, models


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mutation", description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        type=Path,
        help="one-row models, or folders of them (default: generated models). In a folder, "
        "files with a second suffix, such as model.native.onnx, are left out",
    )
    parser.add_argument("--mutants", type=int, default=13, help="for each model (default: 13)")
    parser.add_argument("--seed", type=int, default=0, help="for the mutants (default: 0)")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the mutants for later runs")
    parser.add_argument(
        "--budget",
        type=float,
        help="verify with this max_error and max_flips, and make only mutants of rare rows",
    )
    options = parser.parse_args(arguments)
    originals = []
    for path in options.models:
        found = [file for file in sorted(path.glob("*.onnx")) if "." not in file.stem]
        if not found and not path.is_file():
            parser.error(f"{path} is neither a model nor a folder with .onnx files")
        originals += found or [path]
    if len({path.stem for path in originals}) < len(originals):
        parser.error("two models have the same file name")
    with tempfile.TemporaryDirectory(prefix="rebatch-mutation-") as scratch:
        name = f"seed{options.seed}-count{options.mutants}-budget{options.budget}"
        folder, originals = (
            (options.keep or Path(scratch)) / name,
            originals or models.write(Path(scratch)),
        )
        _report(originals, folder, options.mutants, options.seed, options.budget)


def _report(
    originals: list[Path], folder: Path, count: int, seed: int, budget: float | None
) -> None:
    made, caught = collections.Counter(), collections.Counter()
    for original in originals:
        own = folder / original.stem
        mutants = measure.mutants(original, own, count, seed, budget)
        # A verifier that fails the unchanged conversion would catch every mutant for nothing.
        check = rebatch.verify(
            original, own / measure.CONVERTED, max_error=budget, max_flips=budget
        )
        if mismatch := check.mismatch:
            print(f"{original.stem}: left out, because its conversion fails: {mismatch.cause}")
            continue
        verdicts = [measure.verdict(original, own / mutant.file, budget) for mutant in mutants]
        print(f"{original.stem}: {verdicts.count('caught')} of {len(mutants)} caught", flush=True)
        for mutant, verdict in zip(mutants, verdicts, strict=True):
            made[mutant.kind] += 1
            caught[mutant.kind] += verdict == "caught"
            if verdict != "caught":
                print(f"  {verdict}: {mutant.file}, {mutant.change} (shown by {mutant.shown_by})")
    for kind in sorted(made):
        print(f"Changed {kind}s: {caught[kind]} of {made[kind]} caught")
    fraction = caught.total() / max(made.total(), 1)
    print(f"Caught {caught.total()} of {made.total()} mutants ({fraction:.1%}).")


if __name__ == "__main__":
    main()
