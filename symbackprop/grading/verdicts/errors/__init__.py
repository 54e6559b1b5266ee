"""The common errors of a backward pass. `catalog` lists their rules in search order."""
