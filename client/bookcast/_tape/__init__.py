"""Trades, phases and bars, each handed over once and in order."""
