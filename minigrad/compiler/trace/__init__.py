"""Stage 2: run the function once on tracers, which write down its NumPy calls as a program."""
