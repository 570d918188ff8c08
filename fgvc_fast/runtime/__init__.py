"""How a pass runs: the device, the precision, CUDA graphs and oneDNN."""
