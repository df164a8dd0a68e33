"""HTTP, chat templates and text streaming."""
