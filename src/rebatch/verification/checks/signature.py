"""Compare the states that a runner will feed with those that were given or found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rebatch.numbered import fold
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.faults import Fault

Pairs = Mapping[str, str]


def trials(case: Case) -> list[Pairs]:
    signature = case.pair.signature
    return [] if signature is None or case.pair.one_row else [signature.state]


def same_states(case: Case, _: Check[Pairs], signatures: Sequence[Pairs]) -> Fault | None:
    given, found = case.pair.settings.state, case.result.state
    signed = {output: name for output, name in signatures[0].items() if given.get(output, True)}
    others = {output: name for output, name in signed.items() if found.get(output) != name}
    if given:
        is_wrong = bool(found) and signed != found
    else:
        is_wrong = any(output in found or name in found.values() for output, name in others.items())
    if is_wrong:
        cause = (
            f"the signature of {case.pair.batched.name} has {_describe(signed)}, so a runner would "
            f"not feed {_describe(found)}. Convert it again"
        )
        cause += " with these pairs" if given else ", or give the right pairs with `--state`"
        return Fault(cause)
    if others and not given:
        case.note(
            f"Nothing confirms {_describe(others)} in the signature. Convert the model again or, "
            "if that is right, give all pairs with `--state` to roll them out."
        )
    return None


def _describe(state: Pairs) -> str:
    pairs = ", ".join(fold(f"{output!r} -> {name!r}" for output, name in state.items()))
    return f"the state{'s' * (len(state) > 1)} {pairs}" if state else "no states"
