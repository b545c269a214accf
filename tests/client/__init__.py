"""Tests of the Python SDK and the JavaScript client."""
