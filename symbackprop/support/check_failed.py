"""The exception for an internal error, as `ModelError` is for an error in the input."""

from symbackprop.support.report import Report


class CheckFailed(Exception):
    """The derivation or its code failed verification, so no output was produced."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"{self.report}\nThe numeric comparison failed, so no output was produced."
