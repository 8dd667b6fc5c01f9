"""From lowered code to CUDA C++, and on to a binary."""
