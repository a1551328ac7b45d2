"""Optimizers and gradients for large embedding tables."""
