"""What runs when: software pipelining, the overlap of matmuls with other work, and occupancy."""
