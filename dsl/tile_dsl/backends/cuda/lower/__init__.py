"""From scheduled tile statements to the code of one thread."""
