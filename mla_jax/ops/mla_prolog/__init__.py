"""Everything ahead of attention, for DeepSeek-V4."""
