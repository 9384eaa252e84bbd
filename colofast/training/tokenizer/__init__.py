"""Training the VQ tokenizer."""
