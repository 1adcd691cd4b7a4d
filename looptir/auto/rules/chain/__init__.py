"""Rules for GEMMs whose results are reduced before they reach memory, as in attention."""
