"""Exact numbers, price levels, and a book that is kept in step by records."""
