"""The paged cache, and MLA and GQA over it."""
