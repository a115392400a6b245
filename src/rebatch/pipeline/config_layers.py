"""Read again the config that Snakemake has read, since its reading drops keys and changes names."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snakemake.common.configfile import load_configfile
from snakemake.utils import update_config

from rebatch.pipeline import config, config_text


def as_written(given: Mapping[str, Any], workflow: Any) -> Mapping[str, Any]:
    """Snakemake's `config`, merged anew from config.yaml, `--configfile` and `--config`."""
    options = workflow.config_settings
    named = list(options.configfiles)
    is_replaced = options.replace_workflow_config and options.overwrite_config
    files = [*([] if is_replaced else workflow.configfiles[len(named) :]), *named]
    if not all(Path(file).is_file() for file in files):
        return given  # a pipe can be read only once
    if _merged([*(load_configfile(str(file)) for file in files), options.config]) != given:
        return given  # another workflow, which uses this one as a module, has set it
    return _merged([*map(_file, files), _options(options.config, options.config_args or ())])


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        update_config(merged, copy.deepcopy(dict(layer)))
    return merged


def _file(file: str | Path) -> Mapping[str, Any]:
    is_template = b"__use_yte__" in Path(file).read_bytes()  # only Snakemake can fill one in
    return load_configfile(str(file)) if is_template else config.read(Path(file))


def _options(parsed: Mapping[str, Any], texts: Iterable[str]) -> dict[str, Any]:
    """Snakemake keeps the words in a list or a mapping as text, but not a word on its own."""
    values = dict(parsed)
    for key, _, text in (text.partition("=") for text in texts):
        if key in config_text.PATH_KEYS and isinstance(parsed.get(key), int | float):
            values[key] = text.strip("'\"")
        elif isinstance(parsed.get(key), Mapping | list):
            config_text.parse(text.encode(errors="replace"), f"--config {key}")  # only to check it
    return values
