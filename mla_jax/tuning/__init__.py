"""`autotune`: times the candidates of each stage, and keeps the winners."""
