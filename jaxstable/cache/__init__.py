"""The three rungs: a guarded hit, a retrace that finds a known program, and a compile."""
