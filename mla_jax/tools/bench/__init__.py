"""Timings on the device at hand, and reports from the compilers of others."""
