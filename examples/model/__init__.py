"""A whole model of the V2/V3 family, which generate.py and perplexity.py share."""
