"""TVM's spellings. Only the package's front door imports them."""
