"""The families that `patch` knows. To add one, write a module with a `plan` function (see `swap.Family`) and list it."""

from colofast.patching.swap import Family

FAMILIES: list[Family] = [
]
