"""Everything ahead of attention, for the V2/V3 family."""
