"""Go from videos to a synthetic dataset that is checked for copies. It needs `colofast[train]`.

It writes four folders where you run it. The sizes and steps are tiny, so that it ends in seconds on a CPU, and its
clips are only noise. docs/tutorial.md has settings that learn something.
"""

import colofast
from colofast.data.phantom import write_phantom
from colofast.data.preparing import prepare
from colofast.synthesis import generate_dataset
from colofast.training import train_colodiff

size = {"height": 32, "width": 32, "frames": 4}

write_phantom("videos", clips=12, **size)  # a stand-in for your own recordings
prepare("videos", "real", attributes="finding", workers=1, **size)
train_colodiff("real", "run", preset="demo", vae="none", steps=2, batch_size=2, validation_samples=2, **size)

# Naming the run lets it find the training clips, and replace any generated clip that copies one.
generate_dataset(colofast.load("run"), "synthetic", model="run", per_class=2, seed=0, num_inference_steps=2)
