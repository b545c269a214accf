"""Trades and other events, bars, and how a reader's place among them is found in another epoch."""
