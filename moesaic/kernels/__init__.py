"""Stateless tensor functions. Each GPU kernel has a plain torch reference, which is also the CPU path."""
