"""Captures, packet files and archives, and the sources that play them."""
