import json

import numpy as np
import onnx
import pytest
from support import files_under, policy, run_model

from rebatch.cli import main
from rebatch.transforms import simplifying

WITH_FUNCTIONS = """<ir_version: 9, opset_import: ["" : 18, "local" : 1]>
m (float[1, 64] x) => (float[1, 64] y, float[1, 64] z) {
    zero = Constant<value = float[1, 1] {0}>()
    a = RandomNormalLike(zero)  b = RandomNormalLike(zero)  d = Sub(a, b)
    y = Add(x, d)
    p = local.Noisy(x)  q = local.Noisy(x)  z = Sub(p, q)
}
<domain: "local", opset_import: ["" : 18]>
Noisy (i) => (o) { n = RandomUniformLike(i)  o = Add(i, n) }
"""


@pytest.mark.parametrize("options", [[], ["--no-inline"], ["--no-inline", "--no-aot-inlining"]])
def test_random_draws_are_neither_frozen_nor_merged(tmp_path, options):
    onnx.save(onnx.parser.parse_model(WITH_FUNCTIONS), tmp_path / "m.onnx")
    assert main(["optimize", str(tmp_path / "m.onnx"), *options]) == 0
    y, z = run_model(tmp_path / "m.optimized.onnx", x=np.zeros((1, 64), np.float32))
    assert y.any() and z.any()
    assert "rebatch.hidden" not in onnx.printer.to_text(onnx.load(tmp_path / "m.optimized.onnx"))


def test_a_provider_specific_graph_is_labelled_and_written_to_a_second_file(tmp_path, capsys):
    assert (
        main(
            [
                "optimize",
                str(policy(tmp_path / "m.onnx")),
                str(tmp_path / "o.onnx"),
                "--level",
                "all",
                "--json",
            ]
        )
        == 0
    )
    steps = json.loads(capsys.readouterr().out)["optimization"]["steps"]
    assert [step["name"] for step in steps][::3] == ["inline functions", "save"]
    assert all(step["seconds"] > 0 and step["nodes_after"] > 0 for step in steps)
    assert files_under(tmp_path) == ["m.onnx", "o.cpu.onnx", "o.onnx"]
    assert (
        "cpu provider"
        in {p.key: p.value for p in onnx.load(tmp_path / "o.cpu.onnx").metadata_props}[
            "rebatch.tied_to"
        ]
    )
    assert [entry.domain for entry in onnx.load(tmp_path / "o.onnx").opset_import] == [""]


def test_a_rewrite_that_changes_the_results_writes_nothing(tmp_path, monkeypatch):
    def wrong(model):
        model.graph[-1].op_type = "Sigmoid"

    monkeypatch.setattr(simplifying.rewriter, "rewrite", wrong)
    source = policy(tmp_path / "in/m.onnx")
    assert main(["optimize", str(source), "--save-failure", str(tmp_path / "rows")]) == 1
    assert files_under(source.parent) == ["m.onnx"]
