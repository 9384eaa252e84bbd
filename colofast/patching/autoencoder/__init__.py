"""diffusers' AutoencoderKL, and the convolutional steps that SVD and the tokenizer share with it."""
