"""Data that comes with afnlab: the paper's four benchmarks, and generated tables."""
