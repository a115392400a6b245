"""The commands and their options."""

from __future__ import annotations

from argparse import BooleanOptionalAction

import rebatch
from rebatch.cli import option_groups as groups
from rebatch.cli.option_groups import Parser

_EXIT_STATUS_HELP = (
    "The exit status is 0 on success, 1 if a model failed its checks, 2 for bad input or usage, "
    "and 3 for a problem with the machine, such as a full disk."
)
_DEADLINE_HELP = (
    "find the largest batch whose 99th-percentile latency is within this many milliseconds "
    "(default: 20)"
)


def build_parser() -> Parser:
    parser = Parser(prog="rebatch", description=rebatch.__doc__, epilog=_EXIT_STATUS_HELP)
    parser.add_argument("--version", action="version", version=f"rebatch {rebatch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str) -> Parser:
        """The function `name` in this `module` of the package carries the command out."""
        added = commands.add_parser(
            name, help=text, description=text, epilog=_EXIT_STATUS_HELP, allow_abbrev=False
        )
        added.set_defaults(module=module)
        return added

    convert = command(
        "convert", "converting", "convert a model to a dynamic batch, and write it if it verifies"
    )
    convert.path("src", "SRC", "the ONNX model to convert", nargs="?")
    convert.path(
        "dst", "DST", "the file to write (default: <stem>_batch.onnx beside SRC)", nargs="?"
    )
    convert.path("--checkpoint", "DIR", "convert every model in this folder")
    convert.switch(
        "--tune",
        "time several variants of the batched model on this machine, and keep the fastest at the "
        "batch size --batch (256 if that is not given)",
    )
    convert.value(
        "--tune-seconds", "S", "tune as --tune does, within about S seconds (default: 15)"
    )
    convert.switch(
        "--no-shares",
        "tune for a program that runs the file in onnxruntime itself: do not try giving each "
        "thread a share of the rows, which only `rebatch.load` does",
    )
    groups.add_conversion_options(convert)
    groups.add_output_options(convert)
    groups.add_verification_options(convert)

    verify = command("verify", "checking", "check a batched file against its original, row by row")
    verify.path("original", "ORIGINAL", "the original ONNX model")
    verify.path("batched", "BATCHED", "the batched model to check")
    verify.path(
        "--replay", "ROWS.npz", "check only the rows that an earlier failure saved in this file"
    )
    groups.add_verification_options(verify)

    inspect = command(
        "inspect", "checking", "show a model's batch axes and the nodes that would need a loop"
    )
    inspect.path("model", "MODEL", "the ONNX model to inspect")
    groups.add_conversion_options(inspect)
    groups.add_model_options(inspect)
    groups.add_state_option(inspect)

    bench = command(
        "bench", "measuring", "compare batched throughput and latency with one call per row"
    )
    bench.path("model", "MODEL", "a batched model to time, or an original to convert and then time")
    bench.path(
        "--original",
        "FILE",
        "the model that MODEL was converted from (default: <stem>.onnx beside a MODEL named "
        "<stem>_batch.onnx)",
    )
    bench.value("--deadline-ms", "MS", _DEADLINE_HELP)
    bench.value("--seconds", "S", "time each batch size for at most about S seconds (default: 1.5)")
    bench.switch("--thread-sweep", "repeat the timings with 1, 2, 4, ... threads")
    groups.add_verification_options(bench, "batch sizes to time")

    optimize = command(
        "optimize", "optimizing", "simplify a model's graph, and write it if it verifies"
    )
    optimize.path("src", "SRC", "the ONNX model to simplify")
    optimize.path(
        "dst", "DST", "the file to write (default: <stem>.optimized.onnx beside SRC)", nargs="?"
    )
    optimize.add_argument(
        "--level",
        choices=("basic", "extended", "all"),
        help="onnxruntime's graph optimisation level; above basic its result is not portable, and "
        "is written to a second file (default: basic)",
    )
    optimize.switch(
        "--inline",
        "inline the model's local functions before simplifying (default: on)",
        BooleanOptionalAction,
    )
    optimize.switch(
        "--aot-inlining",
        "let onnxruntime inline functions ahead of time (default: on)",
        BooleanOptionalAction,
    )
    groups.add_output_options(optimize)
    groups.add_verification_options(optimize)

    run = command("run", "pipeline", "run the whole pipeline; options after `--` go to Snakemake")
    run.value(
        "checkpoints",
        "CHECKPOINT",
        "a model file, a folder of models, a glob or an hf:// address",
        nargs="*",
    )
    run.value("--outdir", "DIR", "write the results to this folder (default: results)")
    run.path(
        "--config --configfile",
        "FILE",
        "read settings from this file (default: ./config.yaml if no CHECKPOINT is given)",
    )
    groups.add_cluster_options(run)
    run.switch("-n --dry-run", "list what would be done, and why")
    run.switch(
        "--open-models",
        "do a dry run that also opens each ONNX file, and fails if one is unreadable",
    )
    run.switch("-v --verbose", "show Snakemake's own log")
    run.value("--batch-sizes", "N,N", "batch sizes to verify and time")
    run.value("--deadline-ms", "MS", _DEADLINE_HELP)
    run.switch(
        "--no-benchmark",
        "verify and publish the models, but do not time them",
        "store_false",
        dest="benchmark",
    )
    run.switch("--tune", "time several variants of each batched model, and keep the fastest")
    groups.add_budget_options(run)
    run.switch("--optimize", "also simplify each model's graph, as `rebatch optimize` does")
    run.value(
        "--max-drift",
        "FRACTION",
        "fail a checkpoint whose outputs are further than this from its predecessor's",
    )
    run.switch(
        "--time-every-model", "tune and time each checkpoint, and not only one of each series"
    )
    run.value("--seed", "N", groups.SEED_HELP)
    run.path(
        "--baseline", "SUMMARY.json", "report slowdowns against the summary.json of an earlier run"
    )
    run.switch(
        "--json", "print summary.json, or a dry run's plan, on stdout, and all else on stderr"
    )
    groups.add_runtime_options(run, "the config's `threads`, or 8")

    apply = command("apply", "applying", "run a model over a data set, in shards")
    apply.path("model", "MODEL", "a converted file, or an original")
    apply.path("data", "DATA", "a Parquet file or folder, .npy, .npz or CSV")
    apply.path("out", "OUT", "the folder of Parquet files to write")
    apply.repeated(
        "--column",
        "INPUT=COLUMN[,COLUMN...]",
        "feed INPUT from this column, or from several that are joined into one vector; "
        "a glob such as 'x*' works too",
    )
    apply.value("--shard-rows", "N", "rows in each job and file (default: by the speed)")
    apply.path(
        "--original",
        "FILE",
        "check a few rows of each shard against this original of a converted MODEL "
        "(default: the one beside it)",
    )
    apply.switch("--force", "delete results of another model or other data")
    apply.switch("-n --dry-run", "list the shards, and what each job asks for")
    groups.add_cluster_options(apply)
    groups.add_model_options(apply)
    groups.add_state_option(apply)
    groups.add_runtime_options(apply, "8 on a cluster; here, a small model has a job for each core")

    init = command("init", "pipeline", "write a config and cluster profiles to edit")
    init.path("folder", "DIR", "the folder to write the files to")
    return parser
