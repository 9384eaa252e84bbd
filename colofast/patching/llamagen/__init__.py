"""LlamaGen's GPT and VQ model as their authors released them, and EndoGen's copies, recognised by structure."""
