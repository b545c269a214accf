"""Runs a node as a process, with its settings and logs."""
