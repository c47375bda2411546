"""This package lets an unedited script import Graphcore's packages."""
