"""Read again the config that Snakemake has read, since its reading drops keys and changes names."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from snakemake.utils import update_config

from rebatch.pipeline import config, config_text, snakemake_internals


def as_written(given: Mapping[str, Any], workflow: Any) -> Mapping[str, Any]:
    """Snakemake's `config`, merged anew from config.yaml, `--configfile` and `--config`."""
    files = snakemake_internals.config_files(workflow)
    options, typed = snakemake_internals.config_options(workflow)
    if _merged([*(values for _, values in files), options]) != given:
        return given  # it has another source, such as a workflow that uses this one as a module
    read = ((config.read(file), values) for file, values in files)
    # Only Snakemake can fill in a template.
    layers = [values if "__use_yte__" in own else own for own, values in read]
    return _merged([*layers, _options(options, typed)])


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        update_config(merged, copy.deepcopy(dict(layer)))
    return merged


def _options(parsed: Mapping[str, Any], texts: Iterable[str]) -> dict[str, Any]:
    """Snakemake keeps the words in a list or a mapping as text, but not a word on its own."""
    values = dict(parsed)
    for key, _, text in (text.partition("=") for text in texts):
        if key in config_text.PATH_KEYS and isinstance(parsed.get(key), int | float):
            values[key] = text.strip("'\"")
        elif isinstance(parsed.get(key), Mapping | list):
            config_text.parse(text.encode(errors="replace"), f"--config {key}")  # only to check it
    return values
