"""Speculative decoding: drafting, and verifying the drafts."""
