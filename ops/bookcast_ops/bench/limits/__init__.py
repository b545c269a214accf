"""Each stated limit at its maximum, on real processes, beside a client that must not notice."""
