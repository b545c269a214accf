"""Stand-ins for venues, so that adapters can be run with no network."""
