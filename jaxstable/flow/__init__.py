"""Python control flow on traced values: merged where it is safe, replayed where it is not."""
