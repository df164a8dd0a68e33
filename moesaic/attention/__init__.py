"""The paged KV cache, and MLA and GQA over it."""
