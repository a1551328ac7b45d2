"""From files to batches: read, split, fit the encoder, cache the encoded rows, and serve them."""
