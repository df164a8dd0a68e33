"""Routing, dispatch and combine, and the expert GEMMs."""
