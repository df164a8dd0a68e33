"""Checkpoints, number formats and the memory that holds a rank's weights."""
