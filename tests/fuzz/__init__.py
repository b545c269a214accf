"""Fuzzing of the four parsers, on the virtual network. `make fuzz` runs it under atheris, and pytest runs a little."""
