"""Runs a program as one executable per stretch between branches, reading each predicate on the host."""
