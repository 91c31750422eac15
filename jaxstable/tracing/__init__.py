"""Turns a call into a jaxpr, with as many of its values abstract as it allows, and into templates for the rest."""
