"""Everything after attention."""
