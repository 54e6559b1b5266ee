"""A new element-wise primitive needs only one registry record and one oracle record."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import symbackprop

REGISTRY_RECORD = """
from sympy.codegen.cfunctions import exp2
_register_primitive(Primitive(
    ElementwiseFunction("exp2"), exp2, sign=ResultSign.NONNEGATIVE, can_overflow=True,
    overflow_signs=frozenset([1]), numpy="np.exp2", numba="np.exp2",
))
"""
ORACLE_RECORD = """
ORACLE_PRIMITIVES["exp2"] = OraclePrimitive(
    lambda x: decimals.compute_exp(x * Decimal(2).ln()), np.exp2, (0, math.inf), is_increasing=True
)
"""
USER_PROGRAM = r"""
import math
import symbackprop as sb

derivation = sb.derive(sb.parse("input x\nparam w\nz = w*x\nJ = where(z <= 0, exp2(z), z)"))
assert "exp2" in derivation.render("latex")
assert derivation.check(claims="dJ/dw = where(z <= 0, log(2)*exp2(z), 1)*x").ok
assert not derivation.check(claims="dJ/dw = where(z <= 0, exp2(z), 1)*x").ok
module = derivation.lambdify()
assert math.isclose(module.loss_and_grad({"w": -1.0}, 3.0)[1]["w"], 3 * math.log(2) / 8)
assert module.loss_and_grad({"w": 1e4}, 3.0)[1]["w"] == 3  # The unused branch overflows.
"""


def test_two_records_add_a_primitive_to_documents_code_and_claims(tmp_path):
    package = shutil.copytree(Path(symbackprop.__file__).parent, tmp_path / "symbackprop")
    registry, oracle = package / "ir/primitives.py", package / "verify/oracle/primitives.py"
    source = registry.read_text(encoding="utf-8")
    extended = source.replace("\nPRIMITIVES =", f"{REGISTRY_RECORD}\nPRIMITIVES =")
    registry.write_text(extended, encoding="utf-8")
    oracle.write_text(oracle.read_text(encoding="utf-8") + ORACLE_RECORD, encoding="utf-8")

    result = subprocess.run(
        [sys.executable, "-c", USER_PROGRAM],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
