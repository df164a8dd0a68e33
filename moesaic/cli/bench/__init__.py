"""The `moesaic bench` commands."""
