"""A stream in a browser: `view.LiveView`. Nothing is imported here, so that a bad option is refused at once."""
