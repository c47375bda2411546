"""Looking into an `nn.Module`, and leaving it as it was."""
