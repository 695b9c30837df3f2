"""Searching for the best settings of an optimizer, and carrying them to other sizes."""
