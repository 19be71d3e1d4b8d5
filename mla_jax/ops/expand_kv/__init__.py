"""Each head's keys and values from the latent, for attention without absorption."""
