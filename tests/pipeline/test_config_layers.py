"""The config as a real Snakemake hands it over, which also tests our use of its internals."""

import json
from pathlib import Path

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, ResourceSettings

SNAKEFILE = """
import json, pathlib
from rebatch.pipeline.config_layers import as_written
configfile: "config.yaml"
{more}
pathlib.Path("seen.json").write_text(json.dumps(as_written(config, workflow)))
"""
BOTH = {"checkpoints": "1.10", "baseline": "no", "outdir": "007"}


@pytest.mark.parametrize(
    ("more", "is_replaced", "expected"),
    [
        ("", False, BOTH),
        ("", True, {"baseline": "no", "outdir": "007"}),
        ('configfile: "yte.yaml"', False, BOTH | {"seed": 3}),
        ("config = {'seed': 3}", False, {"seed": 3}),
    ],
)
def test_later_layers_override_earlier_ones(tmp_path, monkeypatch, more, is_replaced, expected):
    monkeypatch.chdir(tmp_path)
    Path("Snakefile").write_text(SNAKEFILE.format(more=more))
    Path("config.yaml").write_text("checkpoints: 1.10\nbaseline: a\noutdir: a\n")
    Path("yte.yaml").write_text("__use_yte__: true\nseed: ?1 + 2\n")
    Path("other.yaml").write_text("baseline: no\noutdir: b\n")
    given = ConfigSettings(
        config={"outdir": 7},
        config_args=["outdir=007"],
        configfiles=[Path("other.yaml")],
        replace_workflow_config=is_replaced,
    )
    with SnakemakeApi() as api:
        api.workflow(ResourceSettings(), given).list_rules()
    assert json.loads(Path("seen.json").read_text()) == expected
