"""Training in one call, with its batching, history and checkpoints."""
