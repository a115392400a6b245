"""Print the table of lowerings for docs/torch.md: python -m rebatch.lowering.coverage"""

from __future__ import annotations

from collections import defaultdict

import onnx

from rebatch.lowering.registry import LOWERINGS

_WITHOUT_A_CALL = {"Constant", "SequenceLength", "Shape", "Size"}
_PREFIXES = {"": "", "ai.onnx.ml": "ml.", "com.microsoft": "ms."}


def table() -> str:
    families = defaultdict(list)
    for (domain, operator), lowering in sorted(LOWERINGS.items()):
        if domain in _PREFIXES:
            families[lowering.family].append(_PREFIXES[domain] + operator)
    families["shape"] = sorted({*families["shape"], *_WITHOUT_A_CALL})
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    missing = sorted(standard - {name for names in families.values() for name in names})
    rows = [*sorted(families.items()), ("*on the host*", missing)]
    lines = [f"| {family} | {', '.join(names)} |" for family, names in rows]
    return "\n".join(["| family | operators |", "| --- | --- |", *lines])


if __name__ == "__main__":
    print(table())
