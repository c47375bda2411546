"""Trains BERT-family encoders for classification, question answering and pretraining."""
