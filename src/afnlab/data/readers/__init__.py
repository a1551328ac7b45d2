"""From files and frames to chunks of cells, and from cells to categories, numbers and dates."""
