"""Tell look-alike classes apart from image labels alone."""
