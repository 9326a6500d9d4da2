"""What a sweep reads from disk or downloads: model files, tokenizers and prompt text."""
