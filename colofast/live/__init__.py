"""A stream in a browser. `view.LiveView` is the whole; this imports nothing, so that a bad option is refused at once."""
