"""Gaussian data, and all that needs a model which reads them only as `W x`."""
