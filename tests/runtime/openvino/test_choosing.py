"""Verification on OpenVINO, and the choice between it and onnxruntime."""

import numpy as np
import pytest
from runtime.openvino.signing import converted
from support import policy, snakemake, summary, write_model
from tuning.fake_comparison import comparing

import rebatch
from rebatch.cli import main
from rebatch.errors import ModelError, UsageError
from rebatch.runtime.openvino.compiled import Compiled
from rebatch.settings import RuntimeSettings
from rebatch.tuning import confirming, providers
from rebatch.tuning.variants import PLAIN

BOTH = ["cpu", "openvino"]
SMALL = {"batch": 8, "seconds": 0.5, "threads": 1}


def spoil(monkeypatch, change):
    """Pass the first output of each run on OpenVINO through `change(compiled, input, output)`."""
    run = Compiled.run
    monkeypatch.setattr(Compiled, "run", lambda self, x: [change(self, x[0], run(self, x)[0])])


def make_fastest(monkeypatch, provider):
    def seconds(each):
        return (1e-9 if each.provider == provider else 1e-8) * (1 + (each.plan == PLAIN) / 1e6)

    monkeypatch.setattr(providers, "compare", comparing(seconds))
    monkeypatch.setattr(confirming, "compare", comparing(seconds))


def test_onnxruntimes_providers_stay_one_list_of_fallbacks():
    settings = RuntimeSettings(providers=["cuda:1", "openvino", "cpu"])
    assert settings.alternatives == {"cuda": ["cuda:1", "cpu"], "openvino": ["openvino"]}
    assert settings.choosing("cpu").providers == ["cuda:1", "cpu"]


@pytest.mark.parametrize(
    "change",
    [
        lambda compiled, x, y: y + 0.01,
        lambda compiled, x, y: y + 0.01 * (compiled.outputs is not None),
        lambda compiled, x, y: y + (np.abs(x) > 1e4).any(axis=(1, 2))[:, None],
        lambda compiled, x, y: y + np.isnan(x).any(),
    ],
    ids=["always", "with fixed shapes", "on huge rows", "beside a NaN"],
)
def test_a_wrong_number_from_openvino_fails_verification(tmp_path, monkeypatch, change):
    original = policy(tmp_path / "m.onnx")
    batched = converted(original)
    spoil(monkeypatch, change)
    assert rebatch.verify(original, batched).passed
    assert "on OpenVINO" in rebatch.verify(original, batched, providers=BOTH).mismatch.cause


def test_integers_that_the_runner_refuses_do_not_fail_verification(tmp_path):
    text = "m (int64[1, 2] x) => (float[1, 2] y) { y = Cast<to = 1>(x) }"
    original = write_model(tmp_path / "m.onnx", text)
    check = rebatch.verify(original, converted(original), providers=["openvino"])
    assert check.passed
    assert any("beyond 32 bits" in note for note in check.notes)


@pytest.mark.parametrize("fastest", BOTH)
@pytest.mark.usefixtures("low_effort")
def test_the_faster_provider_is_named_and_used_from_then_on(tmp_path, monkeypatch, capsys, fastest):
    make_fastest(monkeypatch, fastest)
    original, batched = policy(tmp_path / "m.onnx"), tmp_path / "m_batch.onnx"
    assert main(["convert", str(original), "--providers", "cpu,openvino", "--threads", "1"]) == 0
    said = capsys.readouterr().out
    assert f"Use the provider '{fastest}'" in said
    assert "10.00 times" in said
    check = rebatch.verify(original, batched, providers=BOTH[::-1])
    assert check.passed
    assert check.execution.provider == fastest


@pytest.mark.usefixtures("low_effort")
def test_a_provider_that_fails_verification_is_passed_over(tmp_path, monkeypatch):
    make_fastest(monkeypatch, "openvino")
    spoil(monkeypatch, lambda compiled, x, y: y + 0.01)
    original = policy(tmp_path / "m.onnx")
    tuned = rebatch.tune(original, tmp_path / "b.onnx", providers=BOTH, **SMALL)
    assert tuned.verification.passed
    assert tuned.tuning.execution.provider == "cpu"
    assert "on openvino' failed verification" in tuned.tuning.notes[0]


@pytest.mark.usefixtures("low_effort")
def test_a_provider_that_refuses_the_model_is_passed_over(tmp_path):
    text = "m (double[1, 2] x) => (double[1, 2] y) { y = Neg(x) }"
    original, batched = write_model(tmp_path / "m.onnx", text), tmp_path / "b.onnx"
    with pytest.raises(ModelError, match="OpenVINO cannot load"):
        rebatch.tune(original, batched, providers=["openvino"], **SMALL)
    tuning = rebatch.tune(original, batched, providers=BOTH[::-1], **SMALL).tuning
    assert list(tuning.providers) == ["cpu"]
    assert "'openvino' was passed over" in tuning.notes[0]
    assert rebatch.verify(original, batched, providers=BOTH[::-1]).passed


@pytest.mark.usefixtures("low_effort")
def test_optimize_ties_no_graph_to_openvino(tmp_path):
    batched = converted(policy(tmp_path / "m.onnx"))
    result = rebatch.optimize(batched, providers=["openvino"])
    assert len(result.written) == 1
    assert result.verification.execution.provider == "openvino"
    with pytest.raises(UsageError, match="only onnxruntime"):
        rebatch.optimize(batched, providers=["openvino"], level="all")
    tied = rebatch.optimize(batched, providers=BOTH[::-1], level="all").written[1]
    assert tied.endswith(".cpu.onnx")


@pytest.mark.usefixtures("warm_start")
def test_the_pipeline_chooses_a_provider_and_reports_it(tmp_path):
    policy(tmp_path / "models/m.onnx")
    tune = {"batch": 8, "seconds": 0.5}
    run = snakemake(tmp_path, checkpoints=["models"], providers=BOTH, tune=tune)
    assert run.returncode == 0, run.stdout
    (outdir,) = {page.parent for page in tmp_path.rglob("report.html")}
    (model,) = summary(outdir)["models"]
    assert set(model["tuning"]["providers"]) == set(BOTH)
    assert model["verification"]["execution"] == model["tuning"]["execution"]
    assert "openvino" in model["jobs"][-1]["versions"]
    assert "Use the provider" in (outdir / "report.html").read_text()
