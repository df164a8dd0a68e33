"""Starting, connecting and supervising a job's processes."""
