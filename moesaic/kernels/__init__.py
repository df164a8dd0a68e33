"""Stateless tensor functions. Each GPU kernel has a plain torch twin, which is also the CPU path."""
