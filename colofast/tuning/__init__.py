"""`colofast tune`: measuring routes and tile sizes on this device, for the tables of `colofast.kernels.tables`."""
