import logging

from dpojob_trainer.runtime.warning_log import warn


def test_warning_reaches_the_log_and_the_status_without_its_secret(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    status = []
    warn("100% of hunter2\nis refused", to_status=status.append)
    assert capsys.readouterr() == ("Warning: 100% of <HF_TOKEN>\n  | is refused\n", "")
    assert status == ["100% of <HF_TOKEN>\nis refused"]


def test_rank_that_has_silenced_the_libraries_still_warns(capsys):
    logging.disable(logging.ERROR)
    try:
        warn("The store is away.")
    finally:
        logging.disable(logging.NOTSET)
    assert capsys.readouterr().out == "Warning: The store is away.\n"
