"""Copying KV cache pages beside the steps: to and from host memory, and from a prefill job."""
