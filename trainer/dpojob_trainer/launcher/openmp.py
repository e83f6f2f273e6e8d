"""How OpenMP's threads wait. It reads this as torch loads."""

from collections.abc import Mapping

# A thread that waits for its team spins 300,000 times before it sleeps. On busy cores, that takes the core from the
# very thread that it waits for, after every operation. This count is libgomp's own for when it knows of too few cores.
SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}


def spin_unless_chosen(inherited: Mapping[str, str]) -> dict[str, str]:
    """A count would override the user's policy."""
    return {} if inherited.keys() & {"OMP_WAIT_POLICY", *SHORT_SPIN} else SHORT_SPIN
