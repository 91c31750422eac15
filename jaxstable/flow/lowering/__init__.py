"""Joins the jaxprs of a region's paths into conds and loops. Nothing here runs the user's code."""
