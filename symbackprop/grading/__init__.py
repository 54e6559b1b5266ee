"""Grades a user's answer: claims, a document or code."""

from symbackprop.grading.text.answer_file import parse_claims
from symbackprop.grading.verdicts.claims.check import check_claims
from symbackprop.grading.verdicts.code.check import check_code

__all__ = ["check_claims", "check_code", "parse_claims"]
