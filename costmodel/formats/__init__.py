"""Other people's files: Ansor logs and TenSet task files."""
