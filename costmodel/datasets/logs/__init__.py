"""Finding logs, and grouping, lowering and featurising their records."""
