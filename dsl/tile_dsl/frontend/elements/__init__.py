"""Elements that the IR has no type for: short vectors, and numbers that are stored as codes."""
