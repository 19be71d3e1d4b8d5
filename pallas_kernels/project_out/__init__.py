"""The V projection: each head's attended latent goes through its own matrix."""
