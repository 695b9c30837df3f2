"""Curvature of a given model on given data: operators, Lanczos and stability."""
