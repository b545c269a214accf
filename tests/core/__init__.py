"""Tests of `bookcast_core`."""
