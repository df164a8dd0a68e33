"""Starting and connecting processes, and the command line."""
