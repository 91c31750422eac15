"""Finds the source of a function, and compiles a form of it whose control flow calls `runtime`. Start at `convert`."""
