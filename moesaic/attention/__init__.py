"""The paged KV cache, and MLA, GQA and sparse attention over it."""
