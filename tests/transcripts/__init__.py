"""Conversations with a relay that every client must follow alike. README.md gives their format."""
