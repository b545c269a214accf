"""The session with a relay: dialling, requests, acknowledgements and queries."""
