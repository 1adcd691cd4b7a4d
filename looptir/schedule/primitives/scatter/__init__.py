"""The steps that let a scatter's iterations run side by side."""
