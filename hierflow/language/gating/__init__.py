"""Fitting, scoring, using and exporting a controller."""
