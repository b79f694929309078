"""Evaluating a pml loss or miner on given rows. All knowledge of pml's internals lives here."""
