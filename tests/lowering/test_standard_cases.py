"""The onnx package's operator tests give onnxruntime's results, and the docs list the lowered."""

from collections import defaultdict

import onnx
from lowering import operators
from support import ROOT

from rebatch.lowering.registry import LOWERINGS

WITHOUT_A_CALL = {"Constant", "SequenceLength", "Shape", "Size"}
PREFIXES = {"": "", "ai.onnx.ml": "ml.", "com.microsoft": "ms."}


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


def table_of_lowerings():
    families = defaultdict(list)
    for (domain, operator), lowering in sorted(LOWERINGS.items()):
        if domain in PREFIXES:
            family = lowering.plan.__module__.rpartition(".")[2]
            families[family].append(PREFIXES[domain] + operator)
    families["shape"] = sorted({*families["shape"], *WITHOUT_A_CALL})
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    missing = sorted(standard - {name for names in families.values() for name in names})
    rows = [*sorted(families.items()), ("*on the host*", missing)]
    lines = [f"| {family} | {', '.join(names)} |" for family, names in rows]
    return "\n".join(["| family | operators |", "| --- | --- |", *lines])


def test_the_table_in_the_docs_is_current():
    print(table := table_of_lowerings())  # pytest shows it on a failure, ready to be pasted
    assert table in (ROOT / "docs/torch.md").read_text()
