"""Writes archives, and turns them into tables."""
