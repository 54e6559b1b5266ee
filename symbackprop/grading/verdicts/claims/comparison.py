"""Compares the two sides of a claim at several points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from symbackprop.grading.claims import Claim
from symbackprop.verify.identities import Equality, EvaluatorFactory, merge_outcomes
from symbackprop.verify.oracle.comparison import ComparisonOutcome
from symbackprop.verify.oracle.point_oracle import Oracle
from symbackprop.verify.oracle.recorder import EvaluationError


@dataclass(frozen=True)
class ClaimVerdict:
    """The outcome over all points. If it is wrong, `oracle` and `bindings` are a counterexample."""

    outcome: ComparisonOutcome
    oracle: Oracle | None = None
    bindings: Mapping[str, int] = field(default_factory=dict)

    @property
    def holds(self) -> bool:
        """Whether the sides differ nowhere, and the right side is not undefined everywhere."""
        return not self.outcome.is_mismatch and (
            self.outcome.is_compared or not self.outcome.is_undefined
        )


def get_identity(claim: Claim) -> Equality:
    """Return the equality that `claim` states."""
    return Equality(claim.left, claim.right, claim.given)


def verify_identity(
    identity: Equality,
    oracles: Sequence[Oracle],
    view: EvaluatorFactory,
    left_view: EvaluatorFactory | None = None,
) -> ClaimVerdict:
    """Return the verdict on `identity` at `oracles`, under any convention for tied maxima.

    `view` returns the evaluator for a point. `left_view`, if given, does so for the left side.
    """
    total = ComparisonOutcome()
    for oracle in oracles:
        outcome, bindings = identity.compare_sides(oracle, view, left_view)
        if outcome.is_mismatch:
            others = (
                identity.compare_sides(each, view, left_view)[0]
                for each in oracle.other_conventions
            )
            outcome = next((other for other in others if not other.is_mismatch), outcome)
        if outcome.is_mismatch:
            return ClaimVerdict(outcome, oracle, bindings)
        total = merge_outcomes(total, outcome)
    return ClaimVerdict(total)


def holds_everywhere(identity: Equality, oracles: Sequence[Oracle], view: EvaluatorFactory) -> bool:
    """Return whether `identity`, evaluated through `view`, is defined and true at all `oracles`."""
    try:
        outcome = verify_identity(identity, oracles, view).outcome
    except EvaluationError:
        return False
    return outcome.is_compared and not (outcome.is_mismatch or outcome.is_undefined)
