"""The ops of a neural network's layers and losses."""
