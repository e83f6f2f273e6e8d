"""The work of one step at real size, counted on the simulated GPU. Nothing here is timed, and no GPU is used."""
