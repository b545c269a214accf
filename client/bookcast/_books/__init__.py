"""The client's copy of each book, and the judgement of whether it can be shown."""
