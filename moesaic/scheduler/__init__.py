"""Who runs next, and who owns which cache pages."""
