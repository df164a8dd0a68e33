"""A plan in, a result out: device state, CUDA graphs and sampling."""
