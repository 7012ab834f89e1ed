"""Files to tokens to packed batches, as NumPy arrays."""
