"""colofast beside its rivals and its floors: `python -m bench --help`."""
