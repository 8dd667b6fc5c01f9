"""From Python to the graph."""
