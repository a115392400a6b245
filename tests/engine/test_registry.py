import re
import subprocess
import sys

import pytest

from rebatch.engine import coverage, registry


@pytest.fixture
def empty(monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", {})


@pytest.mark.usefixtures("empty")
def test_rules_may_share_an_operator_but_not_an_opset():
    registry.rule("Op", until=13)(min)
    registry.rule("Op", since=13)(max)
    assert [registry.find("", "Op", opset) for opset in (12, 13)] == [min, max]
    assert registry.find("other", "Op", 13) is None
    with pytest.raises(RuntimeError, match="two rules for one opset"):
        registry.rule("Op", since=12, until=14)(sum)


def test_the_coverage_tables_tell_operators_with_a_rule_from_those_without():
    ruled, unruled = (set(re.findall(r"\w+", part)) for part in coverage.table().split("\n\n"))
    assert {"Conv", "Relu"} <= ruled - unruled
    assert {"NonMaxSuppression", "Unique"} <= unruled - ruled


def test_importing_the_transform_registers_the_rules():
    """Without them every node would loop. This process has them from importing `coverage`."""
    code = "from rebatch.engine import registry, transform; assert registry.find('', 'Relu', 18)"
    subprocess.run([sys.executable, "-c", code], check=True)
