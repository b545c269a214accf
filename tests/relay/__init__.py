"""Tests of `bookcast_relay`."""
