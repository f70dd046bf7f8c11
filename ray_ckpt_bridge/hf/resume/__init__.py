"""What a Trainer's resume must check, or bring back beside its own files."""
