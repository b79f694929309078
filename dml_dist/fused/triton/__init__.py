"""The fused backend in Triton kernels. Importing it imports Triton."""
