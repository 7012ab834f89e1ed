"""The Triton kernels that run on any GPU and take every feature."""
