"""How the application's calls wait, are woken, and survive an exception."""
