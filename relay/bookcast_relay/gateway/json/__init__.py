"""The JSON form of the gateway, for scripts that have no SDK."""
