"""Labelled images: finding, reading and preparing them."""
