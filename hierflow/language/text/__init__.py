"""From files of examples to rows of tokens."""
