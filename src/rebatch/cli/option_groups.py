"""The groups of options that several commands have in common."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rebatch import providers
from rebatch.settings import DATA_MODES

SEED_HELP = "random seed for the generated input rows (default: 0)"


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--axis",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set the batch axis of the input or output NAME: an axis number, 'new' to add a "
        "leading axis, or 'shared' for one value that all rows use; may be repeated",
    )
    add(
        "--config",
        type=user_path,
        metavar="FILE",
        help="read settings from this YAML file; options on the command line override it",
    )
    add("--json", action="store_true", help="print the result as JSON")


def add_verification_options(parser: argparse.ArgumentParser, sizes_help: str) -> None:
    add_model_options(parser)
    add = parser.add_argument
    add(
        "--batch",
        metavar="N",
        help="add N to --batch-sizes; `convert --tune` also tunes for this batch size",
    )
    add("--batch-sizes", metavar="N,N", help=sizes_help)
    add("--seed", metavar="N", help=SEED_HELP)
    add("--effort", metavar="X", help="verify X times the usual number of rows and batch sizes")
    add(
        "--inputs",
        type=user_path,
        metavar="ROWS.npz",
        help="use the input rows recorded in this file instead of generated ones",
    )
    add_state_option(parser)
    add(
        "--rtol",
        metavar="X",
        help="relative tolerance, as a fraction of an output's largest magnitude in a row "
        "(default: depends on the data type)",
    )
    add("--atol", metavar="X", help="absolute tolerance, added to the relative one (default: 0)")
    add_budget_options(parser)
    add(
        "--save-failure",
        type=user_path,
        metavar="DIR",
        help="save the rows that fail verification in this folder (default: a temporary folder)",
    )
    add_runtime_options(parser, "all cores that this process may use")


def add_state_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state",
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="declare a state: OUTPUT is fed back as INPUT at the next step; may be repeated",
    )


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--profile",
        metavar="NAME",
        help="submit the jobs to a cluster: pbs, slurm, or the folder of a Snakemake profile",
    )
    add("-c", "--cores", metavar="N", help="use at most N local cores (default: all)")


def add_budget_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--max-error",
        metavar="X",
        help="error budget: 99%% of rows may differ from the original by at most this fraction of "
        "an output's largest magnitude, such as 0.02; lets --tune lower the precision "
        "(default: none)",
    )
    add(
        "--max-flips",
        metavar="X",
        help="error budget for discrete outputs: the fraction of their values that may differ "
        "(default: 0)",
    )


def add_runtime_options(parser: argparse.ArgumentParser, default_threads: str) -> None:
    add = parser.add_argument
    add(
        "--threads",
        metavar="N",
        help=f"run the model on at most N threads (default: {default_threads})",
    )
    add(
        "--provider",
        "--providers",
        action="append",
        dest="providers",
        metavar="NAME",
        help=f"what runs the model: {', '.join(providers.spellings())}; repeat the option to list "
        "several: cuda and cpu in order of preference, and others for tuning to compare with "
        "them (default: cpu)",
    )
    add(
        "--custom-op-library",
        action="append",
        type=user_path,
        dest="custom_op_libraries",
        metavar="FILE",
        help="load custom operators from this shared library; may be repeated",
    )


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--external-data",
        choices=DATA_MODES,
        help="store the weights in one data file (single), in one file each (per-tensor), or "
        "inside the model unless they are large (auto, the default)",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="overwrite an existing DST even if nothing shows that it was made from SRC",
    )


def add_conversion_options(parser: argparse.ArgumentParser) -> None:
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument(
        "--pad-ragged",
        **flag,
        help="pad outputs whose size differs between rows, and also output their lengths",
    )
    parser.add_argument(
        "--operator",
        action="append",
        default=[],
        metavar="NAME=HOW",
        help="batch the custom operator NAME without a loop: HOW is 'elementwise', or the axis on "
        "which it takes a batch; verification checks the claim; may be repeated",
    )
    parser.add_argument(
        "--loop-all",
        **flag,
        help="run the whole original in a loop over the rows: this gains no speed, but suits a "
        "model that magnifies rounding errors",
    )
    parser.add_argument(
        "--forbid-loops",
        **flag,
        help="fail if any node cannot be batched and would run in a loop over the rows",
    )
