"""Running the user's own training loop, as a script or a function, and hearing its reports."""
