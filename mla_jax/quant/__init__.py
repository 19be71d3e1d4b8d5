"""The kinds of quantisation, and projections in each."""
