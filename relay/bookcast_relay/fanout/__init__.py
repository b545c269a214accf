"""The hot path: each instrument's news, passed to every session that keeps up."""
