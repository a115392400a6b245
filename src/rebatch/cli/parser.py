"""The commands and their options."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import rebatch
from rebatch.settings import DATA_MODES

_EXIT = "Exit status: 0 passed, 1 a model failed, 2 bad input or usage, 3 the machine's fault."


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--axis",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="the batch axis of an input or output: a number, 'new' or 'shared'",
    )
    add(
        "--config",
        type=_path,
        metavar="FILE",
        help="take settings, such as `models`, from a config",
    )
    add("--json", action="store_true", help="print the result as JSON")


def _running_options(parser: argparse.ArgumentParser, sizes: str) -> None:
    _model_options(parser)
    add = parser.add_argument
    add("--batch", metavar="N", help="a batch size to check, and to tune for")
    add("--batch-sizes", metavar="N,N", help=sizes)
    add("--seed", metavar="N", help="of the generated rows (default: 0)")
    add(
        "--inputs", type=_path, metavar="ROWS.npz", help="recorded rows, in place of generated ones"
    )
    add(
        "--state",
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="an output that feeds an input at the next step",
    )
    add("--rtol", metavar="X", help="the tolerance as a share of a row's scale (default: by type)")
    add("--atol", metavar="X", help="an absolute tolerance on top (default: 0)")
    add(
        "--save-failure",
        type=_path,
        metavar="DIR",
        help="where a mismatch's rows go (default: a temporary folder)",
    )
    _runtime_options(parser)


def _runtime_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threads", metavar="N", help="at most this many (default: the cores granted)")
    add(
        "--provider",
        "--providers",
        action="append",
        dest="providers",
        metavar="NAME",
        help="cpu, cuda or cuda:N; may be repeated",
    )
    add(
        "--custom-op-library",
        action="append",
        type=_path,
        dest="custom_op_libraries",
        metavar="FILE",
        help="load custom operators; may be repeated",
    )


def _output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--external-data",
        choices=DATA_MODES,
        help="weights in one data file, or a file each (default: auto, by size)",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace DST even if it is not an earlier output of SRC",
    )


def _engine_options(parser: argparse.ArgumentParser) -> None:
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument("--pad-ragged", **flag, help="pad ragged outputs, and add their lengths")
    parser.add_argument("--forbid-loops", **flag, help="fail if any node needs a per-row loop")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rebatch", description=rebatch.__doc__, epilog=_EXIT)
    parser.add_argument("--version", action="version", version=f"rebatch {rebatch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=text, description=text, epilog=_EXIT, allow_abbrev=False
        )
        added.set_defaults(module=module)
        return added

    more_sizes = "batch sizes to check on top of the default sweep"
    convert = command("convert", "converting", "convert a model, verify it, and only then write it")
    convert.add_argument("src", nargs="?", type=_path, metavar="SRC")
    convert.add_argument(
        "dst", nargs="?", type=_path, metavar="DST", help="default: <stem>_batch.onnx beside SRC"
    )
    convert.add_argument(
        "--checkpoint", type=_path, metavar="DIR", help="convert each model of a folder"
    )
    convert.add_argument(
        "--tune",
        action="store_true",
        default=None,
        help="keep the variant that is fastest here at --batch (default: 256)",
    )
    convert.add_argument(
        "--tune-seconds", metavar="S", help="the time budget of --tune (default: 15)"
    )
    _engine_options(convert)
    _output_options(convert)
    _running_options(convert, more_sizes)

    verify = command("verify", "checking", "check a batched file against its original, row by row")
    verify.add_argument("original", type=_path, metavar="ORIGINAL")
    verify.add_argument("batched", type=_path, metavar="BATCHED")
    verify.add_argument(
        "--replay", type=_path, metavar="ROWS.npz", help="run only the rows of a saved failure"
    )
    _running_options(verify, more_sizes)

    inspect = command("inspect", "checking", "show the batch axes, and each node that would loop")
    inspect.add_argument("model", type=_path, metavar="MODEL")
    _engine_options(inspect)
    _model_options(inspect)

    bench = command("bench", "measuring", "measure throughput and latency beside a per-row loop")
    bench.add_argument("model", type=_path, metavar="MODEL", help="an original, or a batched file")
    bench.add_argument(
        "--original", type=_path, metavar="FILE", help="the original of a batched MODEL"
    )
    bench.add_argument(
        "--deadline-ms",
        metavar="MS",
        help="find the largest batch whose p99 meets this (default: 20)",
    )
    bench.add_argument("--seconds", metavar="S", help="the most that one point is timed for")
    bench.add_argument(
        "--thread-sweep", action="store_true", default=None, help="also time 1, 2, 4, ... threads"
    )
    _running_options(bench, "batch sizes to time")

    optimize = command(
        "optimize", "optimizing", "simplify a model's graph, verify it, and write it"
    )
    optimize.add_argument("src", type=_path, metavar="SRC")
    optimize.add_argument(
        "dst",
        nargs="?",
        type=_path,
        metavar="DST",
        help="default: <stem>.optimized.onnx beside SRC",
    )
    optimize.add_argument(
        "--level",
        choices=("basic", "extended", "all"),
        help="of onnxruntime; above basic, its graph goes to a second file (default: basic)",
    )
    optimize.add_argument(
        "--inline", action=argparse.BooleanOptionalAction, help="inline local functions first"
    )
    optimize.add_argument(
        "--aot-inlining",
        action=argparse.BooleanOptionalAction,
        help="let onnxruntime inline functions ahead of time",
    )
    _output_options(optimize)
    _running_options(optimize, more_sizes)

    run = command("run", "pipeline", "run the whole pipeline; options after `--` go to Snakemake")
    run.add_argument(
        "checkpoints", nargs="*", metavar="CHECKPOINT", help="a file, a folder or a glob"
    )
    run.add_argument("--outdir", metavar="DIR", help="default: results")
    run.add_argument(
        "--config",
        "--configfile",
        type=_path,
        metavar="FILE",
        help="default: ./config.yaml, if no CHECKPOINT is given",
    )
    run.add_argument("--profile", metavar="NAME", help="pbs, slurm, or a profile's folder")
    run.add_argument(
        "-n", "--dry-run", action="store_true", help="show the jobs, and write nothing"
    )
    run.add_argument("-c", "--cores", metavar="N", help="local cores to use (default: all)")
    run.add_argument("--batch-sizes", metavar="N,N")
    run.add_argument("--deadline-ms", metavar="MS")
    run.add_argument("--tune", action="store_true", default=None, help="add the tuning stage")
    run.add_argument(
        "--optimize", action="store_true", default=None, help="add the optimising stage"
    )
    run.add_argument("--seed", metavar="N")
    run.add_argument(
        "--baseline",
        type=_path,
        metavar="SUMMARY.json",
        help="flag slowdowns against an earlier run",
    )
    run.add_argument(
        "--json", action="store_true", help="print summary.json, and the rest on stderr"
    )
    _runtime_options(run)

    init = command("init", "pipeline", "write a config and cluster profiles to edit")
    init.add_argument("folder", type=_path, metavar="DIR")
    return parser
