"""Brings a session that is new or behind up to the present."""
