"""Design matrices, linear algebra, optimisers, compiled kernels and threads."""
