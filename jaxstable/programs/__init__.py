"""Jaxprs: making them, telling when two are the same program, and jitting one with its constants as inputs."""
