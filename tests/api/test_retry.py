"""A rule that is at fault costs speed, not the conversion."""

import json
from pathlib import Path

import pytest
from support import assert_batches, constant_output, files_under, write_model

import rebatch
from rebatch.api import retry
from rebatch.cli import main
from rebatch.engine import registry, rules  # noqa: F401 (fills the registry)
from rebatch.engine.driver import Context
from rebatch.verification import verifier

pytestmark = pytest.mark.usefixtures("low_effort")


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Writes a chain of operators. The rules of all but Neg compute Abs instead."""

    def write(*operators):
        for operator in set(operators) - {"Neg"}:
            wrong = registry.Entry(lambda context, call: context.apply("Abs", call[0]), range(99))
            monkeypatch.setitem(registry.REGISTRY, ("", operator), [wrong])
        nodes = "\n".join(f"v{k + 1} = {name}(v{k})" for k, name in enumerate(operators))
        text = f"m (float[1, 4] v0) => (float[1, 4] v{len(operators)}) {{ {nodes} }}"
        return write_model(tmp_path / "m.onnx", text)

    return write


def looped(conversion):
    return [node.node for node in conversion.looped]


def test_only_the_nodes_at_fault_are_looped(tmp_path, faulty):
    source, batched = faulty("Sin", "Neg", "Tanh"), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True)
    assert looped(converted) == ["v1", "v3"]
    assert "per-row loop for v1 (Sin), v3 (Tanh)" in converted.notes[-1]
    assert_batches(source, batched, (4,), name="v0")
    assert files_under(tmp_path) == ["b.onnx", "m.onnx"]


def test_a_rule_that_fails_in_every_layer_does_not_use_up_the_tries(tmp_path, faulty):
    source = faulty(*["Neg", "Sin"] * (retry.MAX_RETRIES + 1))
    converted = rebatch.convert(source, tmp_path / "b.onnx", verify=True)
    assert [node.operator for node in converted.looped] == ["Sin"] * (retry.MAX_RETRIES + 1)


def test_tuning_keeps_the_loop_in_its_variants(tmp_path, faulty):
    source, batched = faulty("Neg", "Sin"), tmp_path / "b.onnx"
    tuned = rebatch.tune(source, batched, batch=4, threads=1, seconds=0.005)
    assert looped(tuned.conversion) == ["v2"]
    assert "per-row loop for v2 (Sin)" in tuned.conversion.notes[-1]
    assert_batches(source, batched, (4,), name="v0")


@pytest.mark.parametrize(
    ("options", "note"), [([], "did not help"), (["--forbid-loops"], "loops are forbidden")]
)
def test_a_model_that_still_fails_keeps_its_first_mismatch(
    tmp_path, faulty, monkeypatch, capsys, options, note
):
    monkeypatch.setattr(retry, "MAX_RETRIES", 1)
    monkeypatch.setattr(Context, "loop_all", lambda context, graph, _: context.run(graph))
    source, evidence = faulty("Sin", "Neg", "Tanh"), tmp_path / "evidence"
    assert main(["convert", str(source), "--json", "--save-failure", str(evidence), *options]) == 1
    (report,) = json.loads(capsys.readouterr().out)["models"]
    check = report["verification"]
    assert report["written"] is None and report["conversion"]["looped"] == []
    assert check["mismatch"]["first_node"] == "v1 (Sin)" and note in check["notes"][-1]
    assert Path(check["mismatch"]["saved_rows"]).parent == evidence
    assert main([*check["mismatch"]["replay"].split()[1:], "--json"]) == 1
    assert "v1 (Sin)" in capsys.readouterr().out


@pytest.mark.parametrize("budget", [1e-3, 0.99])
def test_a_faulty_rule_is_looped_under_any_budget(tmp_path, faulty, budget):
    source, batched = faulty("Neg", "Sin"), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True, max_error=budget)
    assert looped(converted) == ["v2"]
    assert converted.verification.budget.exact
    assert files_under(tmp_path) == ["b.onnx", "m.onnx"]


TOO_MANY = ("Sin", "Cos", "Tanh", "Sigmoid", "Softsign", "Exp")
WHOLE = "per-row loop for the whole original"


def watch_verifier(monkeypatch, change=lambda mismatch: None):
    """Returns a list that says of each verification whether it was only a replay."""
    real, replays = verifier.run, []

    def run(*arguments, saved=None, **options):
        replays.append(saved is not None)
        check = real(*arguments, saved=saved, **options)
        if check.mismatch:
            change(check.mismatch)
        return check

    monkeypatch.setattr(verifier, "run", run)
    return replays


def test_the_whole_original_is_looped_if_single_nodes_do_not_help(tmp_path, faulty, monkeypatch):
    source, batched = faulty("Neg", *TOO_MANY), tmp_path / "b.onnx"
    replays = watch_verifier(monkeypatch)
    converted = rebatch.convert(source, batched)
    assert len(converted.looped) == len(TOO_MANY) + 1 and WHOLE in converted.notes[-1]
    assert replays == [False, *[True] * (retry.MAX_RETRIES + 1), False]
    assert_batches(source, batched, (4,), name="v0")
    assert files_under(tmp_path) == ["b.onnx", "m.onnx"]


@pytest.mark.parametrize("budget", [{}, {"max_error": 1e-3}])
@pytest.mark.parametrize("tunes", [False, True])
def test_the_whole_original_is_looped_if_no_node_is_named(
    tmp_path, faulty, monkeypatch, tunes, budget
):
    source, batched = faulty("Neg", "Sin"), tmp_path / "b.onnx"
    watch_verifier(monkeypatch, lambda mismatch: setattr(mismatch, "first_node", None))
    if tunes:
        made = rebatch.tune(source, batched, batch=4, threads=1, seconds=0.005, **budget).conversion
    else:
        made = rebatch.convert(source, batched, **budget)
    assert looped(made) == ["v1", "v2"] and any(WHOLE in note for note in made.notes)
    assert_batches(source, batched, (4,), name="v0")


def test_the_whole_original_is_not_looped_if_loops_are_forbidden(tmp_path, faulty, monkeypatch):
    replays = watch_verifier(monkeypatch, lambda mismatch: setattr(mismatch, "first_node", None))
    with pytest.raises(rebatch.MismatchError):
        rebatch.convert(faulty("Sin"), tmp_path / "b.onnx", forbid_loops=True)
    assert replays == [False]


def test_a_failure_that_no_loop_can_mend_is_not_tried_again(tmp_path, monkeypatch):
    replays = watch_verifier(monkeypatch)
    with pytest.raises(rebatch.MismatchError):
        rebatch.convert(constant_output(tmp_path / "m.onnx"), tmp_path / "b.onnx")
    assert replays == [False]


def test_a_node_that_is_in_a_loop_already_costs_no_try(tmp_path, faulty, monkeypatch):
    source = faulty("Sin", "Neg")
    monkeypatch.delitem(registry.REGISTRY, ("", "Neg"))
    replays = watch_verifier(monkeypatch, lambda found: setattr(found, "first_node", "v2 (Neg)"))
    assert WHOLE in rebatch.convert(source, tmp_path / "b.onnx").notes[-1]
    assert replays == [False, True, False]
