"""The peers and tables of docs/performance.md that the wheel leaves out. They need a clone."""
