"""A loop nest to the padded tables that features are computed from."""
