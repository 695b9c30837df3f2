"""The decoder, its tokenizer, and their loading from a checkpoint."""
