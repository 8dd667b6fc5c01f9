"""What exists only for TileLang's sake, and each use of a private API of torch or Triton."""
