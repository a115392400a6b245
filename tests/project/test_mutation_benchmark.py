"""The mutation benchmark keeps only mutants that differ, and makes the same ones for a seed."""

import numpy as np
import onnx
from support import policy

from benchmarks.mutation import measure
from benchmarks.mutation.search import Search


def test_the_search_tells_a_rare_difference_from_none():
    def model(body):
        text = f"""<ir_version: 9, opset_import: ["" : 18]>
            model (float[batch, 4] x) => (float[batch, 4] y) <float limit = {{200}}> {{ {body} }}"""
        return onnx.parser.parse_model(text).SerializeToString()

    search = Search(model("y = Min(x, limit)"), {"x": 0, "y": 0}, np.random.default_rng(0))
    assert search.difference(model("y = Min(limit, x)")) is None
    assert search.difference(model("y = Identity(x)")) not in (None, "ordinary values")
    assert search.difference(model("y = Max(x, limit)")) == "ordinary values"


def test_a_seed_decides_the_mutants_and_the_verifier_judges_them(tmp_path):
    original = policy(tmp_path / "policy.onnx")
    first, again, other = (
        measure.mutants(original, tmp_path / name, 2, seed)
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert len(first) == 2
    assert first == again != other
    assert measure.verdict(original, tmp_path / "first" / first[0].file) == "caught"
    assert measure.verdict(original, tmp_path / "first" / measure.CONVERTED) == "survived"
