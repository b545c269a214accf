"""The page in headless Chromium, against real processes."""
