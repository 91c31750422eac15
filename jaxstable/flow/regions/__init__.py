"""Traces each path through a piece of code, and merges what the paths leave behind. Start at `region.Region`."""
