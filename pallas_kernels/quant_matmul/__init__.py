"""A projection of float tokens: quantise, multiply and dequantise."""
