"""Records, their framing, and the names and patterns that they carry. docs/protocol.md is the specification."""
