"""Photos with their maps and boxes, and text that Matplotlib draws as it is."""
