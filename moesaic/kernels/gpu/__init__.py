"""The kernels for NVIDIA GPUs, written in Triton. Their docstrings are those of their reference versions."""
