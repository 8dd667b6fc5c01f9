"""A formula as a graph of pure expressions over indices, and its algebra."""
