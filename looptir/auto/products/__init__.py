"""Rules for contractions: whatever is a batch of matrix products once its axes are grouped."""
