"""What a node measures of itself, and how it keeps its pauses short."""
