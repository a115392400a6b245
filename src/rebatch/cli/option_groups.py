"""The kinds of option, and the groups of options that several commands have in common."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rebatch import providers
from rebatch.settings import DATA_MODES

SEED_HELP = "random seed for the generated input rows (default: 0)"


class Parser(argparse.ArgumentParser):
    """An option that is not given is None or empty, so that it overrides nothing in a config.

    Values stay text, since the settings parse and check them.
    """

    def value(self, name: str, metavar: str, text: str, **more: Any) -> None:
        """`name` may hold several spellings, as in `-c --cores`."""
        self.add_argument(*name.split(), metavar=metavar, help=text, **more)

    def path(self, name: str, metavar: str, text: str, **more: Any) -> None:
        self.value(name, metavar, text, type=user_path, **more)

    def repeated(self, name: str, metavar: str, text: str, **more: Any) -> None:
        self.value(name, metavar, f"{text}; may be repeated", action="append", default=[], **more)

    def switch(self, name: str, text: str, action: Any = "store_true", **more: Any) -> None:
        self.add_argument(*name.split(), action=action, default=None, help=text, **more)


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_model_options(parser: Parser) -> None:
    parser.repeated(
        "--axis",
        "NAME=VALUE",
        "set the batch axis of the input or output NAME: an axis number, 'new' to add a leading "
        "axis, or 'shared' for one value that all rows use",
    )
    parser.path(
        "--config",
        "FILE",
        "read settings from this YAML file; options on the command line override it",
    )
    parser.switch("--json", "print the result as JSON")


def add_verification_options(
    parser: Parser, sizes_help: str = "batch sizes to verify in addition to the default ones"
) -> None:
    add_model_options(parser)
    parser.value(
        "--batch", "N", "add N to --batch-sizes; `convert --tune` also tunes for this batch size"
    )
    parser.value("--batch-sizes", "N,N", sizes_help)
    parser.value("--seed", "N", SEED_HELP)
    parser.value("--effort", "X", "verify X times the usual number of rows and batch sizes")
    parser.path(
        "--inputs", "ROWS.npz", "use the input rows recorded in this file instead of generated ones"
    )
    add_state_option(parser)
    parser.value(
        "--rtol",
        "X",
        "relative tolerance, as a fraction of an output's largest magnitude in a row "
        "(default: depends on the data type)",
    )
    parser.value("--atol", "X", "absolute tolerance, added to the relative one (default: 0)")
    add_budget_options(parser)
    parser.path(
        "--save-failure",
        "DIR",
        "save the rows that fail verification in this folder (default: a temporary folder)",
    )
    add_runtime_options(parser, "all cores that this process may use")


def add_state_option(parser: Parser) -> None:
    parser.repeated(
        "--state", "OUTPUT=INPUT", "declare a state: OUTPUT is fed back as INPUT at the next step"
    )


def add_cluster_options(parser: Parser) -> None:
    parser.value(
        "--profile",
        "NAME",
        "submit the jobs to a cluster: pbs, slurm, or the folder of a Snakemake profile",
    )
    parser.value("-c --cores", "N", "use at most N local cores (default: all)")


def add_budget_options(parser: Parser) -> None:
    parser.value(
        "--max-error",
        "X",
        "error budget: 99%% of rows may differ from the original by at most this fraction of an "
        "output's largest magnitude, such as 0.02; lets --tune lower the precision (default: none)",
    )
    parser.value(
        "--max-flips",
        "X",
        "error budget for discrete outputs: the fraction of their values that may differ "
        "(default: 0)",
    )


def add_runtime_options(parser: Parser, default_threads: str) -> None:
    parser.value(
        "--threads", "N", f"run the model on at most N threads (default: {default_threads})"
    )
    parser.value(
        "--provider --providers",
        "NAME",
        f"what runs the model: {', '.join(providers.spellings())}; repeat the option to list "
        "several: cuda and cpu in order of preference, and others for tuning to compare with "
        "them (default: cpu)",
        action="append",
        dest="providers",
    )
    parser.repeated(
        "--custom-op-library",
        "FILE",
        "load custom operators from this shared library",
        type=user_path,
        dest="custom_op_libraries",
    )


def add_output_options(parser: Parser) -> None:
    parser.add_argument(
        "--external-data",
        choices=DATA_MODES,
        help="store the weights in one data file (single), in one file each (per-tensor), or "
        "inside the model unless they are large (auto, the default)",
    )
    parser.switch(
        "--force", "overwrite an existing DST even if nothing shows that it was made from SRC"
    )


def add_conversion_options(parser: Parser) -> None:
    parser.switch(
        "--pad-ragged", "pad outputs whose size differs between rows, and also output their lengths"
    )
    parser.repeated(
        "--operator",
        "NAME=HOW",
        "batch the custom operator NAME without a loop: HOW is 'elementwise', or the axis on which "
        "it takes a batch; verification checks the claim",
    )
    parser.switch(
        "--loop-all",
        "run the whole original in a loop over the rows: this gains no speed, but suits a model "
        "that magnifies rounding errors",
    )
    parser.switch(
        "--forbid-loops", "fail if any node cannot be batched and would run in a loop over the rows"
    )
