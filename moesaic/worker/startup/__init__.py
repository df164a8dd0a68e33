"""What a worker does once, before it is ready: load, size the KV cache and warm up."""
