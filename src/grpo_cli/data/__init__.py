"""Files and hub sets become problems; problems become prompt ids."""
