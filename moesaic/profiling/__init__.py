"""From the ranks' torch traces to a merged trace and a report on the collectives. It needs no torch."""
