"""Runs llguidance in processes of its own, so that a grammar's crash, hang or blow-up costs one request."""
