"""The types of the reports that `--json` prints. Their keys are public: add to them, and change none."""
