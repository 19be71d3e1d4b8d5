"""`npu_mla_prolog`, which despite its name is the V2/V3 family's preprocess."""
