"""One training loop, and one objective per model."""

from colofast.extras import naming_extras

with naming_extras():
    from colofast.training.colodiff.train import train_colodiff
    from colofast.training.depthpilot.train import train_depthpilot
    from colofast.training.endogen.train import train_endogen
    from colofast.training.session import Session
    from colofast.training.tokenizer.train import train_tokenizer

__all__ = ["Session", "train_colodiff", "train_depthpilot", "train_endogen", "train_tokenizer"]
