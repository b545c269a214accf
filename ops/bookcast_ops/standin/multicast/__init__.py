"""A stand-in for an exchange's multicast feed and its recovery services."""
