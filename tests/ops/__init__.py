"""Tests of `bookcast_ops`."""
