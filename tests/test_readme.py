"""What the README shows is what the product prints."""

import re
from pathlib import Path

import pytest

import symbackprop as sb

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
_, MODEL, STEP, CODE, CHECK, PYTHON, PYTORCH = re.findall(r"```\w*\n(.*?)```", README, re.DOTALL)


@pytest.fixture(scope="module")
def derivation():
    return sb.derive(sb.parse(MODEL))


def test_the_step_is_in_the_document(derivation):
    assert STEP in derivation.render()


def test_the_code_is_in_the_module(derivation):
    assert set(CODE.splitlines()) <= set(derivation.source().splitlines())


def test_the_table_is_in_the_report(derivation):
    def normalize_rows(table):
        return {re.sub(r"[\d.e-]{2,}\s|\s|\d", "", row) for row in table.splitlines()}

    assert normalize_rows(CHECK) <= normalize_rows(str(derivation.check()))


def test_the_python_example_runs():
    names = {}
    exec(PYTHON, names)
    assert names["grads"]["W_1"].shape == (8, 4)


def test_the_pytorch_example_runs():
    names = {"sb": sb, "torch": pytest.importorskip("torch", reason="needs PyTorch")}
    exec(PYTORCH, names)
    assert "TransformerEncoderLayer" in names["page"]


@pytest.mark.parametrize("target", re.findall(r"\]\(([^)]+)\)", README))
def test_link_target_exists(target):
    assert (ROOT / target).exists()
