"""Where a program recompiles, why, and what to change."""
