"""A formula as a kernel: its traces, the programs that they are scheduled into, and its op."""
