"""LlamaGen's VQ tokenizer."""
