"""The hybrid model over sparse, hashed features. docs/wide.md describes it."""
