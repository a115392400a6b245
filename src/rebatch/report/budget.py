"""The two verdicts under an error budget in words, the same in every form of the report."""

from __future__ import annotations

from rebatch.results import BudgetCheck, Variant, Verification


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def standing(variant: Variant) -> str:
    return {None: "", True: "within", False: "over"}[variant.within_budget]


def budget_verdicts(check: Verification | None) -> list[str]:
    """A line for each verdict that was reached, and none without a budget."""
    if check is None or (budget := check.budget) is None:
        return []
    lines = []
    if budget.within_budget is not None:
        lines.append(
            f"Within the budget: {'yes' if budget.within_budget else 'NO'}.{_cost(budget)}"
        )
    if budget.exact:
        lines.append("Rows are independent: yes. The file also passes without a budget.")
    elif budget.independent:
        lines.append(
            "Rows are independent: yes. At every batch size they agree with the file's own results "
            "at batch 1, whatever the other rows hold."
        )
    elif budget.independent is not None:
        lines.append("Rows are independent: NO. A row's result depends on its batch.")
    return lines


def _cost(budget: BudgetCheck) -> str:
    parts = []
    if budget.error is not None:
        allowed = "" if budget.max_error is None else f" (max_error {budget.max_error:g})"
        worst = f"the worst has {figure(budget.worst_error)}"
        worst += f" in {budget.output!r}" if budget.output else ""
        parts.append(f"99 % have an error of at most {figure(budget.error)}{allowed}, and {worst}")
    if budget.flips is not None:
        allowed = f"max_flips {budget.max_flips or 0:g}"
        parts.append(
            f"the fraction of discrete values that flip is {figure(budget.flips)} ({allowed})"
        )
    if not parts:
        return ""
    rows = f"{budget.rows:,} {budget.kind_of_rows} row{'s' * (budget.rows != 1)}"
    rows += f", with rollouts of {budget.rollout_steps} steps" if budget.rollout_steps else ""
    return f" On {rows}, {'; '.join(parts)}."
