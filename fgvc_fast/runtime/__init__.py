"""How a network is obtained and run: timm's models, the device, the precision, CUDA graphs and oneDNN."""
