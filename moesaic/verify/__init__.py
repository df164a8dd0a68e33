"""`moesaic verify`: run the engine, record every layer, and hold each against a plain reference."""
