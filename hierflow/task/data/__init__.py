"""The kinds of data that are not Gaussian, and the base of all kinds."""
