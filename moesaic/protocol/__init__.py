"""Messages between processes, and their transport. Nothing here imports torch."""
