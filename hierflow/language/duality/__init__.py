"""The duality test on a language model."""
