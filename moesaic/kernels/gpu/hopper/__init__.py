"""Warp-specialised kernels for Hopper, in Triton's Gluon dialect, for the shapes where most of the time goes."""
