"""This package decides what happens to the torch calls inside a `forward` on the device."""
