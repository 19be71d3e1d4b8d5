"""The scores by which an indexer ranks the keys of a paged cache."""
