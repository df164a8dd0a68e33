"""The parts of the output parser. Each reader is a generator that pauses until more text has arrived."""
