"""Takes whole pages out of a cache, as a cache of their own."""
