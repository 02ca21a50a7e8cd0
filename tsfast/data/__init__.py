"""From users' files to series on a grid, and from series to batches of windows."""
