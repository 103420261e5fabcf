"""Stage 4, with the `fast` extra: turn runs of those calls into machine code."""
