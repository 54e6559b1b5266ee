"""The command that prints the tables of docs/performance.md."""

import os
import platform
from importlib.metadata import version

import click

# These tie OpenBLAS to an older processor's kernels, and it reads them when it is loaded.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

CONTENDERS = ("torch", "torch-compile", "jax", "numpy", "numba", "products")
DTYPES = ("float64", "float32")
PARTS = ("derivation", "large-models", "gradients", "derivatives")
LIBRARIES = ("numpy", "numba", "torch", "jax", "casadi", "sympy")


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--only", "parts", multiple=True, type=click.Choice(PARTS), help="Run this part.")
@click.option("-c", "--contender", "contenders", multiple=True, type=click.Choice(CONTENDERS))
@click.option("-d", "--dtype", "dtypes", multiple=True, type=click.Choice(DTYPES))
@click.option("--rounds", default=5, show_default=True, help="Rounds for each contender.")
@click.option("--cpu-time", is_flag=True, help="Compare CPU time on one core, for a busy machine.")
def main(
    workloads: tuple[str, ...],
    parts: tuple[str, ...],
    contenders: tuple[str, ...],
    dtypes: tuple[str, ...],
    rounds: int,
    cpu_time: bool,
) -> None:
    """Time the derivation, and the exported gradients beside PyTorch and JAX.

    WORKLOADS, such as `tiny` or `gmm`, are named in benchmarks/workloads.py and programs.py. The
    groups are `networks`, `programs` and `other-sizes`. With any, only their gradients are timed.
    """
    parts = parts or (("gradients",) if workloads else PARTS)
    if cpu_time:  # Numba and XLA read these when they are loaded.
        os.environ |= {"NUMBA_NUM_THREADS": "1", "NPROC": "1"}
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
    # These parts go first, as a child's peak memory starts from the size of its parent.
    if "derivation" in parts:
        from benchmarks import derivation

        derivation.print_report(repeats=min(rounds, 3))
    if "large-models" in parts:
        from benchmarks import large_models

        large_models.print_report()

    from benchmarks import derivatives, gradients

    choices = click.Choice([*gradients.GROUPS, *gradients.WORKLOADS])
    selected = [choices.convert(name, None, None) for name in workloads or ("networks", "programs")]
    names = [name for group in selected for name in gradients.GROUPS.get(group, [group])]
    timer = gradients.Timer(rounds, uses_cpu_time=cpu_time)
    for dtype in dtypes or DTYPES:
        if "gradients" in parts:
            gradients.print_report(names, dtype, contenders or CONTENDERS, timer)
        if "derivatives" in parts:
            derivatives.print_report(dtype, contenders or CONTENDERS, timer)


main()
