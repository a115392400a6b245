"""The onnx package's operator tests give onnxruntime's results, and the docs list the lowered."""

from lowering import operators
from support import ROOT

from rebatch.lowering import coverage


def test_every_case_is_right_and_nearly_all_are_lowered():
    outcomes, failures = {}, []
    for name, case in operators.standard_cases().items():
        try:
            outcomes[name] = operators.outcome(case)
        except Exception as error:
            failures.append(f"{name}: {error}")
    assert not failures
    lowered, host = (list(outcomes.values()).count(kind) for kind in ("lowered", "host"))
    assert lowered > 4 * host


def test_the_table_in_the_docs_is_current():
    assert coverage.table() in (ROOT / "docs/torch.md").read_text()
