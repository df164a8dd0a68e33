"""The chat routes. Each protocol translates its request into a `Turn`, and the events of its `Reply` back."""
