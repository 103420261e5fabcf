"""Stage 1: find everything that a function reads, as conditions to check before each replay."""
