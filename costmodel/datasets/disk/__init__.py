"""Features on disk: data sets in shards, and the .npz file."""
