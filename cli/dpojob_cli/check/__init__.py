"""`dpojob check`: starts the ranks of `dpojob_trainer.preflight`, follows their reports, and judges them."""
