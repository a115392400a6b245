"""Measure the share of faulty files that `rebatch.verify` catches with no settings."""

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
        folder = (options.keep or Path(scratch)) / f"seed{options.seed}-count{options.mutants}"
        _report(originals or models.write(Path(scratch)), folder, options.mutants, options.seed)


def _report(originals: list[Path], folder: Path, count: int, seed: int) -> None:
    made, caught = collections.Counter(), collections.Counter()
    for original in originals:
        own = folder / original.stem
        mutants = measure.mutants(original, own, count, seed)
        # A verifier that fails the unchanged conversion would catch every mutant for nothing.
        if mismatch := rebatch.verify(original, own / measure.CONVERTED).mismatch:
            print(f"{original.stem}: left out, because its conversion fails: {mismatch.cause}")
            continue
        verdicts = [measure.verdict(original, own / mutant.file) for mutant in mutants]
        print(f"{original.stem}: {verdicts.count('caught')} of {len(mutants)} caught", flush=True)
        for mutant, verdict in zip(mutants, verdicts, strict=True):
            made[mutant.kind] += 1
            caught[mutant.kind] += verdict == "caught"
            if verdict != "caught":
                print(f"  {verdict}: {mutant.file}, {mutant.change} (shown by {mutant.shown_by})")
    for kind in sorted(made):
        print(f"Changed {kind}s: {caught[kind]} of {made[kind]} caught")
    share = caught.total() / max(made.total(), 1)
    print(f"Caught {caught.total()} of {made.total()} mutants ({share:.1%}).")


if __name__ == "__main__":
    main()
