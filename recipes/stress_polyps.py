"""The demo recipe's last step: `python recipes/stress_polyps.py RUN MODEL` writes the model that ships.

So briefly trained a model draws too few polyps. Moving their prototype away from that of a normal colon acts as
guidance on that one label, and costs no second pass.
"""

import sys

import torch

import colofast

STRESS = 1.7


def main(run: str, output: str) -> None:
    pipe = colofast.load(run, "cpu")
    attributes = pipe.model.config.attributes
    table = pipe.model.prototypes[list(attributes).index("finding")].weight
    normal, polyp = map(attributes["finding"].index, ("normal", "polyp"))
    with torch.no_grad():
        table[polyp] = torch.lerp(table[normal], table[polyp], STRESS)
    pipe.to(torch.float16).save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
