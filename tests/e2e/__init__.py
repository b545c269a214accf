"""Tests of whole networks, real and simulated."""
