"""What stands for Graphcore's CNN trainer: a checkpoint per epoch, and the actions on those."""
