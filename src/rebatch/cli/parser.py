"""The commands and their options."""

from __future__ import annotations

import argparse

import rebatch
from rebatch.cli.option_groups import (
    SEED_HELP,
    add_budget_options,
    add_cluster_options,
    add_conversion_options,
    add_model_options,
    add_output_options,
    add_runtime_options,
    add_state_option,
    add_verification_options,
    user_path,
)

_EXIT_STATUS_HELP = (
    "The exit status is 0 on success, 1 if a model failed its checks, 2 for bad input or usage, "
    "and 3 for a problem with the machine, such as a full disk."
)
_DEADLINE_HELP = (
    "find the largest batch whose 99th-percentile latency is within this many milliseconds "
    "(default: 20)"
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rebatch", description=rebatch.__doc__, epilog=_EXIT_STATUS_HELP
    )
    parser.add_argument("--version", action="version", version=f"rebatch {rebatch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=text, description=text, epilog=_EXIT_STATUS_HELP, allow_abbrev=False
        )
        added.set_defaults(module=module)
        return added

    extra_sizes_help = "batch sizes to verify in addition to the default ones"
    convert = command(
        "convert", "converting", "convert a model to a dynamic batch, and write it if it verifies"
    )
    convert.add_argument(
        "src", nargs="?", type=user_path, metavar="SRC", help="the ONNX model to convert"
    )
    convert.add_argument(
        "dst",
        nargs="?",
        type=user_path,
        metavar="DST",
        help="the file to write (default: <stem>_batch.onnx beside SRC)",
    )
    convert.add_argument(
        "--checkpoint", type=user_path, metavar="DIR", help="convert every model in this folder"
    )
    convert.add_argument(
        "--tune",
        action="store_true",
        default=None,
        help="time several variants of the batched model on this machine, and keep the fastest at "
        "the batch size --batch (256 if that is not given)",
    )
    convert.add_argument(
        "--tune-seconds",
        metavar="S",
        help="tune as --tune does, within about S seconds (default: 15)",
    )
    convert.add_argument(
        "--no-shares",
        action="store_true",
        help="tune for a program that runs the file in onnxruntime itself: do not try giving each "
        "thread a share of the rows, which only `rebatch.load` does",
    )
    add_conversion_options(convert)
    add_output_options(convert)
    add_verification_options(convert, extra_sizes_help)

    verify = command("verify", "checking", "check a batched file against its original, row by row")
    verify.add_argument(
        "original", type=user_path, metavar="ORIGINAL", help="the original ONNX model"
    )
    verify.add_argument(
        "batched", type=user_path, metavar="BATCHED", help="the batched model to check"
    )
    verify.add_argument(
        "--replay",
        type=user_path,
        metavar="ROWS.npz",
        help="check only the rows that an earlier failure saved in this file",
    )
    add_verification_options(verify, extra_sizes_help)

    inspect = command(
        "inspect", "checking", "show a model's batch axes and the nodes that would need a loop"
    )
    inspect.add_argument("model", type=user_path, metavar="MODEL", help="the ONNX model to inspect")
    add_conversion_options(inspect)
    add_model_options(inspect)
    add_state_option(inspect)

    bench = command(
        "bench", "measuring", "compare batched throughput and latency with one call per row"
    )
    bench.add_argument(
        "model",
        type=user_path,
        metavar="MODEL",
        help="a batched model to time, or an original to convert and then time",
    )
    bench.add_argument(
        "--original",
        type=user_path,
        metavar="FILE",
        help="the model that MODEL was converted from (default: <stem>.onnx beside a MODEL named "
        "<stem>_batch.onnx)",
    )
    bench.add_argument(
        "--deadline-ms",
        metavar="MS",
        help=_DEADLINE_HELP,
    )
    bench.add_argument(
        "--seconds",
        metavar="S",
        help="time each batch size for at most about S seconds (default: 1.5)",
    )
    bench.add_argument(
        "--thread-sweep",
        action="store_true",
        default=None,
        help="repeat the timings with 1, 2, 4, ... threads",
    )
    add_verification_options(bench, "batch sizes to time")

    optimize = command(
        "optimize", "optimizing", "simplify a model's graph, and write it if it verifies"
    )
    optimize.add_argument("src", type=user_path, metavar="SRC", help="the ONNX model to simplify")
    optimize.add_argument(
        "dst",
        nargs="?",
        type=user_path,
        metavar="DST",
        help="the file to write (default: <stem>.optimized.onnx beside SRC)",
    )
    optimize.add_argument(
        "--level",
        choices=("basic", "extended", "all"),
        help="onnxruntime's graph optimisation level; above basic its result is not portable, and "
        "is written to a second file (default: basic)",
    )
    optimize.add_argument(
        "--inline",
        action=argparse.BooleanOptionalAction,
        help="inline the model's local functions before simplifying (default: on)",
    )
    optimize.add_argument(
        "--aot-inlining",
        action=argparse.BooleanOptionalAction,
        help="let onnxruntime inline functions ahead of time (default: on)",
    )
    add_output_options(optimize)
    add_verification_options(optimize, extra_sizes_help)

    run = command("run", "pipeline", "run the whole pipeline; options after `--` go to Snakemake")
    run.add_argument(
        "checkpoints",
        nargs="*",
        metavar="CHECKPOINT",
        help="a model file, a folder of models, a glob or an hf:// address",
    )
    run.add_argument(
        "--outdir", metavar="DIR", help="write the results to this folder (default: results)"
    )
    run.add_argument(
        "--config",
        "--configfile",
        type=user_path,
        metavar="FILE",
        help="read settings from this file (default: ./config.yaml if no CHECKPOINT is given)",
    )
    add_cluster_options(run)
    run.add_argument(
        "-n", "--dry-run", action="store_true", help="list what would be done, and why"
    )
    run.add_argument(
        "--open-models",
        action="store_true",
        default=None,
        help="do a dry run that also opens each ONNX file, and fails if one is unreadable",
    )
    run.add_argument("-v", "--verbose", action="store_true", help="show Snakemake's own log")
    run.add_argument("--batch-sizes", metavar="N,N", help="batch sizes to verify and time")
    run.add_argument("--deadline-ms", metavar="MS", help=_DEADLINE_HELP)
    run.add_argument(
        "--no-benchmark",
        dest="benchmark",
        action="store_false",
        default=None,
        help="verify and publish the models, but do not time them",
    )
    run.add_argument(
        "--tune",
        action="store_true",
        default=None,
        help="time several variants of each batched model, and keep the fastest",
    )
    add_budget_options(run)
    run.add_argument(
        "--optimize",
        action="store_true",
        default=None,
        help="also simplify each model's graph, as `rebatch optimize` does",
    )
    run.add_argument(
        "--max-drift",
        metavar="FRACTION",
        help="fail a checkpoint whose outputs are further than this from its predecessor's",
    )
    run.add_argument(
        "--time-every-model",
        action="store_true",
        default=None,
        help="tune and time each checkpoint, and not only one of each series",
    )
    run.add_argument("--seed", metavar="N", help=SEED_HELP)
    run.add_argument(
        "--baseline",
        type=user_path,
        metavar="SUMMARY.json",
        help="report slowdowns against the summary.json of an earlier run",
    )
    run.add_argument(
        "--json",
        action="store_true",
        help="print summary.json, or a dry run's plan, on stdout, and all else on stderr",
    )
    add_runtime_options(run, "the config's `threads`, or 8")

    _add_apply(command("apply", "applying", "run a model over a data set, in shards"))

    init = command("init", "pipeline", "write a config and cluster profiles to edit")
    init.add_argument(
        "folder", type=user_path, metavar="DIR", help="the folder to write the files to"
    )
    return parser


def _add_apply(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=user_path, metavar="MODEL", help="a converted file, or an original")
    add("data", type=user_path, metavar="DATA", help="a Parquet file or folder, .npy, .npz or CSV")
    add("out", type=user_path, metavar="OUT", help="the folder of Parquet files to write")
    add(
        "--column",
        action="append",
        default=[],
        metavar="INPUT=COLUMN[,COLUMN...]",
        help="feed INPUT from this column, or from several that are joined into one vector; "
        "a glob such as 'x*' works too; may be repeated",
    )
    add("--shard-rows", metavar="N", help="rows in each job and file (default: by the speed)")
    add(
        "--original",
        type=user_path,
        metavar="FILE",
        help="check a few rows of each shard against this original of a converted MODEL "
        "(default: the one beside it)",
    )
    add("--force", action="store_true", help="delete results of another model or other data")
    add("-n", "--dry-run", action="store_true", help="list the shards, and what each job asks for")
    add_cluster_options(parser)
    add_model_options(parser)
    add_state_option(parser)
    add_runtime_options(parser, "8 on a cluster; here, a small model has a job for each core")
