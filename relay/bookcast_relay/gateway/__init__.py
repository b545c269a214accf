"""The relay behind WebSockets, for browsers and for scripts in any language."""
