"""The indexer of V3.2, GLM-5 and V4, which selects the keys that each token attends to."""
