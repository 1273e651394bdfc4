"""Round the lengths of a batch up, for graphs that cannot be packed, so that a few CUDA graphs serve all."""
