"""From a location in the spec to data files on this machine."""
