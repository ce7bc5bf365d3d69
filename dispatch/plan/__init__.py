"""From a graph to a plan: kernels in order, the memory that they use, and their replay."""
