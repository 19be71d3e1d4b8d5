"""What `mla_preprocess` and `mla_prolog` share on the way from x to q and the kv rows.

Both normalise x, project it down to a q latent and a kv row, cache that row, and project the latent
up to the heads. Each supplies its own operands, how it finishes the kv row, and its up projection.
"""
