"""Tests of `bookcast_handler`."""
