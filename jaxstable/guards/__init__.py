"""Guards as data. `build` turns a snapshot into a `plan`, from which come both the `code` and the `explanation`."""
