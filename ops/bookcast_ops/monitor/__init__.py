"""Looks at a running network, for operators."""
