"""The one quantizer: its arithmetic, its range estimators and the layer that uses them."""
