"""What `mla_preprocess` and `mla_prolog` share. It is no op of its own."""
