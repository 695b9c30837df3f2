"""Making gates on any model, and fitting them."""
