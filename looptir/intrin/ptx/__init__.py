"""Device functions around PTX instructions, a file per family, each with its simulator twin."""
