"""Aids, sweeps, panels and intervals: what makes a comparison of optimizers fair."""
