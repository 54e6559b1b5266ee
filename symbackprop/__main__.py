from symbackprop.cli import run

run()
