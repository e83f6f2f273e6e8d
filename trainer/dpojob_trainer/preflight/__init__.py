"""Checks before step 1: `dpojob validate`, the rehearsal, and the hardware check that `dpojob check` runs."""
