"""How OpenMP's threads wait. OpenMP reads these variables as torch loads."""

from collections.abc import Mapping

# A thread that waits for its team spins 300,000 times before it sleeps. On busy cores, that takes the core from the
# very thread that it waits for, after every operation. libgomp itself uses this count when cores are too few.
SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}


def spin_unless_chosen(inherited: Mapping[str, str]) -> dict[str, str]:
    """The short spin count, unless the user has set a count or a wait policy, which it would override."""
    return {} if inherited.keys() & {"OMP_WAIT_POLICY", *SHORT_SPIN} else SHORT_SPIN
