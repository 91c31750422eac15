"""Python and NumPy numbers that depend on traced values. They are carried in 64 bits, and keep their own meaning.

Start at `number.Number`. It has one `cases.Case` for each type that it can have.
"""
