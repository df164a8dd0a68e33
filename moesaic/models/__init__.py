"""Architectures and checkpoint names."""
