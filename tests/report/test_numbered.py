import itertools
import re

import numpy as np
import onnx
import pytest

from rebatch.cli import main
from rebatch.numbered import fold, fold_rows


@pytest.mark.parametrize(
    ("texts", "folded"),
    [
        (["a1", "a2", "a3"], ["a1", "a2", "a3"]),
        (["x", *(f"a{k}" for k in (10, 2, 1, 3, 7)), "y"], ["x", "a{1-3, 7, 10}", "y"]),
        ([f"s{k:04}" for k in range(100, 900, 100)], ["s{0100, 0200, ..., 0800}"]),
        ([f"o{k} -> i{k} [1, 2]" for k in range(5)], ["o{0-4} -> i{0-4} [1, 2]"]),
        ([f"o{k} -> i{3 - k}" for k in range(4)], ["o0 -> i3", "o1 -> i2", "o2 -> i1", "o3 -> i0"]),
        ([f"l{a}.h{b}" for a in (0, 1) for b in range(4)], ["l0.h{0-3}", "l1.h{0-3}"]),
    ],
)
def test_texts_that_differ_in_one_number_are_joined(texts, folded):
    assert fold(texts) == folded


def test_a_row_with_another_axis_stays_apart():
    rows = [(f"c{k}", int(k == 2)) for k in range(6)]
    assert fold_rows(rows) == [("c{0-1, 3-5}", "0"), ("c2", "1")]


def spelt_out(text):
    if not (span := re.search(r"\{(.*?)\}", text)):
        return [text]
    numbers, parts = [], iter(span[1].split(", "))
    for part in parts:
        if part == "...":
            step = numbers[-1] - numbers[-2]
            numbers += range(numbers[-1] + step, int(next(parts)) + 1, step)
        else:
            ends = [int(end) for end in part.split("-")]
            numbers += range(ends[0], ends[-1] + 1)
    return [text.replace(span[0], str(number)) for number in numbers]


def test_nothing_is_lost_or_made_up():
    random = np.random.default_rng(0)
    for size, step in itertools.product(range(40), (1, 5)):
        pairs = random.integers(0, (12, 2), (size, 2))
        texts = {f"o{step * a}.{b} of i{step * a}" for a, b in pairs}
        assert sorted(t for each in fold(sorted(texts)) for t in spelt_out(each)) == sorted(texts)


def test_a_model_with_many_caches_prints_a_few_lines(tmp_path, capsys):
    layers = range(12)
    inputs = ", ".join(f"float[1,past,2] past_{k}" for k in layers)
    outputs = ", ".join(f"float[1,total,2] present_{k}" for k in layers)
    nodes = " ".join(f"present_{k} = Concat<axis=1>(past_{k}, x)" for k in layers)
    header = '<ir_version: 8, opset_import: ["": 17]>'
    graph = f"g (float[1,1,2] x, {inputs}) => ({outputs}) {{ {nodes} }}"
    onnx.save(onnx.parser.parse_model(header + graph), source := tmp_path / "m.onnx")
    assert main(["inspect", str(source)]) == 0
    printed = capsys.readouterr().out
    assert "State: 'present_{0-11}' feeds 'past_{0-11}'" in printed
    assert len(printed.splitlines()) < 9
    assert main(["inspect", str(source), "--json"]) == 0
    assert '"present_7": "past_7"' in capsys.readouterr().out
