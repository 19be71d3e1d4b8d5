"""V4's compressors, which pool groups of tokens into entries and indexer keys."""
