"""The methods of `Schedule`, by family. Each checks its arguments and calls a primitive."""
