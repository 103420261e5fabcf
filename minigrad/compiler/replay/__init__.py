"""Stage 3: write the program out as a Python function that checks the guards and calls NumPy."""
