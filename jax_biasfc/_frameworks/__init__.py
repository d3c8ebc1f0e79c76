"""What the layers and quantizers of the model libraries share."""
