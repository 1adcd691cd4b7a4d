"""What joins the parts: `build`, the built module and its report, and the public `Schedule`."""
