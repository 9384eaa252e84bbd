"""EndoGen: its transformer, decoding, and the model that joins them."""
