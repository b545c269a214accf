"""An archive as tables."""
