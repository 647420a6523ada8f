"""Time and node-seconds when a worker needs a new node, as ratios to a floor that knows the future."""
