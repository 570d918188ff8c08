"""The networks and their box arithmetic, in plain torch."""
