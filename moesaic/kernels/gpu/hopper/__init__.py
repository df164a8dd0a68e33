"""Warp-specialised kernels for Hopper, in Triton's Gluon dialect. They take the shapes where arithmetic is the bound."""
