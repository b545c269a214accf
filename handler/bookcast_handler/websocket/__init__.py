"""Venues that stream over WebSockets: their adapters, and the recovery that keeps their books in step."""
